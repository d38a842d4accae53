#include "trainer/data/tokens/token_info.h"

#include "base/json.h"
#include "parallel/status.h"

namespace tessera {

absl::StatusOr<TokenInfo> TokenInfo::Read(const std::string& file) {
  TESSERA_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(file));
  try {
    TokenInfo info{.tokens = json.value("tokens", int64_t{0}),
                   .longest = json.value("longest", int64_t{0}),
                   .end_of_turn_ids = json.value("end_of_turn_ids", std::set<int64_t>()),
                   .example = json.value("example", "")};
    if (json.at("kind") == "chats") info.kind = Kind::kChats;
    if (json.at("kind") == "pairs") info.kind = Kind::kPairs;
    if (json.contains("chat_template")) info.chat_template = json["chat_template"];
    return info;
  } catch (const Json::exception&) {
    return BadInput(file, " is not as `tokenize` writes it. Tokenize again, or delete it.");
  }
}

}  // namespace tessera

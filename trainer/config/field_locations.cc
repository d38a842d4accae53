#include "trainer/config/field_locations.h"

#include "absl/strings/str_cat.h"
#include "trainer/config/text_proto.h"

namespace tessera {
namespace {

using google::protobuf::io::Tokenizer;

// Follows the nesting of a textproto, a token at a time.
class Scanner {
 public:
  void See(const TextToken& token) {
    const std::string& text = token.text;
    Scope& scope = scopes_.back();
    if (text == "{" || text == "<") {
      scopes_.push_back({scope.field.empty() ? scope.prefix : scope.field + "."});
    } else if (text == "}" || text == ">") {
      if (scopes_.size() > 1) scopes_.pop_back();
    } else if (text == "[" || text == "]") {
      scope.in_brackets = text == "[";
    } else if (token.type == Tokenizer::TYPE_IDENTIFIER && !scope.in_brackets && !value_is_next_) {
      scope.field = absl::StrCat(scope.prefix, text);
      locations_.push_back({scope.field, token.line, token.column});
    }
    value_is_next_ = text == ":" || text == "-";
  }

  const std::vector<FieldLocation>& locations() const { return locations_; }

 private:
  struct Scope {
    std::string prefix;
    std::string field;
    bool in_brackets = false;
  };

  std::vector<Scope> scopes_{1};
  std::vector<FieldLocation> locations_;
  bool value_is_next_ = false;
};

}  // namespace

std::vector<FieldLocation> FindFieldLocations(std::string_view text) {
  // Deeper text does not parse, and its paths would grow without bound.
  constexpr size_t kMaxPathBytes = 1000;
  Scanner scanner;
  ForEachToken(text, [&](const TextToken& token) {
    scanner.See(token);
    return scanner.locations().empty() || scanner.locations().back().path.size() < kMaxPathBytes;
  });
  return scanner.locations();
}

}  // namespace tessera

#include "trainer/config/text_proto.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "parallel/status.h"

namespace tessera {
namespace {

class FirstError final : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, int column, absl::string_view message) override {
    if (!error) error = {line, column, std::string(message)};
  }

  std::optional<ParseError> error;
};

}  // namespace

absl::StatusOr<std::string> Normalize(std::string_view text, const std::string& origin) {
  if (absl::StrContains(text, '\0')) {
    return BadInput(origin, " is binary, or UTF-16. Save it as plain text in UTF-8.");
  }
  return absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"),
                             {{"\r\n", "\n"}, {"\r", "\n"}});
}

std::optional<ParseError> ParseTextProto(const std::string& text,
                                         google::protobuf::Message& message) {
  FirstError errors;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&errors);
  parser.SetRecursionLimit(100);
  if (parser.ParseFromString(text, &message) || errors.error) return errors.error;
  return ParseError{0, 0, "It does not parse"};
}

}  // namespace tessera

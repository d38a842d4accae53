#include "trainer/config/text_proto.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>

#include <algorithm>

#include "absl/strings/ascii.h"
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

// Up to 07, octal and decimal agree.
std::optional<ParseError> FindOctal(std::string_view text) {
  std::optional<ParseError> error;
  ForEachToken(text, [&](const TextToken& token) {
    const std::string& digits = token.text;
    const size_t first = digits.find_first_not_of('0');
    const bool is_padded =
        first > 0 && first < digits.size() && std::ranges::all_of(digits, absl::ascii_isdigit);
    if (is_padded && (first + 1 < digits.size() || digits.back() > '7')) {
      error = {token.line, token.column,
               absl::StrCat(digits, " has a leading zero, which would make it octal. Write ",
                            digits.substr(first))};
    }
    return !error;
  });
  return error;
}

}  // namespace

absl::StatusOr<std::string> Normalize(std::string_view text, const std::string& origin) {
  if (absl::StrContains(text, '\0')) {
    return BadInput(origin, " is binary, or UTF-16. Save it as plain text in UTF-8.");
  }
  return absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"),
                             {{"\r\n", "\n"}, {"\r", "\n"}});
}

void ForEachToken(std::string_view text, const std::function<bool(const TextToken&)>& visit) {
  using google::protobuf::io::Tokenizer;
  google::protobuf::io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  FirstError ignored;
  Tokenizer tokenizer(&stream, &ignored);
  tokenizer.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
  tokenizer.set_allow_f_after_float(true);
  while (tokenizer.Next() && visit(tokenizer.current())) {
  }
}

std::optional<ParseError> ParseTextProto(const std::string& text,
                                         google::protobuf::Message& message) {
  if (std::optional<ParseError> error = FindOctal(text)) return error;
  FirstError errors;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&errors);
  parser.SetRecursionLimit(100);
  if (parser.ParseFromString(text, &message) || errors.error) return errors.error;
  return ParseError{0, 0, "It does not parse"};
}

}  // namespace tessera

#include "trainer/config/mentions.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

using google::protobuf::io::Tokenizer;

class IgnoreErrors final : public google::protobuf::io::ErrorCollector {
  void RecordError(int, int, absl::string_view) override {}
};

// Follows the nesting of a textproto, a token at a time.
class Scanner {
 public:
  void See(const Tokenizer::Token& token) {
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
      mentions_.push_back({scope.field, token.line, token.column});
    }
    value_is_next_ = text == ":" || text == "-";
  }

  const std::vector<Mention>& mentions() const { return mentions_; }

 private:
  struct Scope {
    std::string prefix;
    std::string field;
    bool in_brackets = false;
  };

  std::vector<Scope> scopes_{1};
  std::vector<Mention> mentions_;
  bool value_is_next_ = false;
};

}  // namespace

std::vector<Mention> FindMentions(std::string_view text) {
  // Deeper text does not parse, and its paths would grow without bound.
  constexpr size_t kLongestPath = 1000;
  google::protobuf::io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  IgnoreErrors errors;
  Tokenizer tokenizer(&stream, &errors);
  tokenizer.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
  tokenizer.set_allow_f_after_float(true);
  Scanner scanner;
  while (tokenizer.Next() &&
         (scanner.mentions().empty() || scanner.mentions().back().path.size() < kLongestPath)) {
    scanner.See(tokenizer.current());
  }
  return scanner.mentions();
}

}  // namespace tessera

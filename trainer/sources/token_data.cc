#include "trainer/sources/token_data.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/data/built_in_text.h"
#include "trainer/data/open_files.h"
#include "trainer/data/token_source.h"
#include "trainer/sources/sources.h"

namespace tessera {
namespace {

absl::StatusOr<std::vector<TokenFile>> Open(const config::Source& source, const config::Data& data,
                                            const SourceRequest& request) {
  TokenFileOptions options{.vocab_size = request.vocab_size,
                           .has_tokenizer = request.has_tokenizer};
  if (source.has_token_dtype() || data.has_token_dtype()) {
    options.width = 1 << ((source.has_token_dtype() ? source.token_dtype() : data.token_dtype()) -
                          config::UINT8);
  }
  return OpenTokenFiles({source.files().begin(), source.files().end()}, options);
}

// One example of zeros, which fills a sample.
TokenFile BlankFile(int64_t sequence_length) {
  const int64_t size = sequence_length + 1;
  const auto zeros = std::make_shared<const std::string>(size, '\0');
  return {.tokens = TokenArray({"a blank", *zeros, zeros}, 0, size, {}),
          .examples = {{"a blank", 1, [size](int64_t example) { return example * size; }}}};
}

Registry::SourceOrError OpenPart(const FileLists& part, const config::Data& data,
                                 const SourceRequest& request) {
  TokenSourceOptions options{.sequence_length = data.sequence_length(),
                             .vocab_size = request.vocab_size,
                             .pack = data.pack(),
                             .truncate = data.truncate()};
  if (request.shapes_only) return MakeTokenSource({BlankFile(data.sequence_length())}, options);
  options.remark = part.warning;
  if (data.shuffle() && !request.validation) options.shuffle_seed = part.seed;
  if (part.lists.empty() && request.has_tokenizer) {
    return BadInput(request.validation ? "data.validation_files" : "data.files",
                    " is empty, and the built-in text", kNeedsTokens);
  }
  if (part.lists.empty()) {
    return MakeTokenSource({BuiltInText(/*held_out=*/request.validation)}, options);
  }
  std::vector<TokenFile> files;
  for (const config::Source& source : part.lists) {
    TESSERA_ASSIGN_OR_RETURN(std::vector<TokenFile> more, Open(source, data, request));
    std::ranges::move(more, std::back_inserter(files));
  }
  return MakeTokenSource(std::move(files), options);
}

}  // namespace

Registry::SourceOrError TokensFrom(const config::Data& data, const SourceRequest& request) {
  if (data.truncate() && !data.pack()) {
    return BadInput("data.truncate is true, but only applies with data.pack.");
  }
  if (Flatten(data.alignments()) != Flatten(config::Alignments())) {
    return BadInput("data.alignments is for an Evoformer, but this model reads tokens.");
  }
  return MixSources(request, [&](const FileLists& part) { return OpenPart(part, data, request); });
}

}  // namespace tessera

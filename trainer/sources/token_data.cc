#include "trainer/sources/token_data.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/data/built_in_text.h"
#include "trainer/data/companions.h"
#include "trainer/data/open_files.h"
#include "trainer/data/token_source.h"
#include "trainer/sources/sources.h"

namespace tessera {
namespace {

using TokenFiles = std::vector<TokenFile>;

TokenFileOptions FileOptionsFrom(const config::Data& data) {
  return {.olmo_label_masks = data.olmo_label_masks(),
          .follow_links = data.follow_links(),
          .check_content = data.check_content(),
          .may_pack = data.pack() || !data.has_pack()};
}

absl::StatusOr<TokenFiles> Open(const config::Source& source, const config::Data& data,
                                const SourceRequest& request) {
  TokenFileOptions options = FileOptionsFrom(data);
  options.vocab_size = request.vocab_size;
  options.has_tokenizer = request.has_tokenizer;
  if (source.has_token_dtype() || data.has_token_dtype()) {
    options.width = 1 << ((source.has_token_dtype() ? source.token_dtype() : data.token_dtype()) -
                          config::UINT8);
  }
  return OpenTokenFiles({source.files().begin(), source.files().end()}, options);
}

// One example of zeros, which fills a sample.
TokenFile BlankFile(int64_t sequence_length) {
  const int64_t size = sequence_length + 1;
  const DataFile zeros = DataFile::InMemory("a blank", std::string(size, '\0'));
  const auto starts = [all = std::vector<int64_t>{0, size}](Range examples) {
    return std::vector(all.begin() + examples.begin, all.begin() + examples.end);
  };
  return {.tokens = TokenArray(zeros, 0, size, {}), .examples = {{zeros, 1, starts}}};
}

absl::StatusOr<TokenFiles> OpenPart(const FileLists& part, const config::Data& data,
                                    const SourceRequest& request) {
  if (request.shapes_only) return TokenFiles{BlankFile(data.sequence_length())};
  if (part.lists.empty() && request.has_tokenizer) {
    return BadInput(request.validation ? "data.validation_files" : "data.files",
                    " is empty, and the built-in text", kNeedsTokens);
  }
  if (part.lists.empty()) return TokenFiles{BuiltInText(/*held_out=*/request.validation)};
  TokenFiles files;
  for (const config::Source& source : part.lists) {
    TESSERA_ASSIGN_OR_RETURN(TokenFiles more, Open(source, data, request));
    std::ranges::move(more, std::back_inserter(files));
  }
  return files;
}

absl::StatusOr<Sources> OpenAll(const std::vector<FileLists>& parts, const config::Data& data,
                                const SourceRequest& request) {
  TokenSourceOptions options{.sequence_length = data.sequence_length(),
                             .vocab_size = request.vocab_size,
                             .pack = data.has_pack() ? std::optional(data.pack()) : std::nullopt,
                             .truncate = data.truncate()};
  std::vector<TokenFiles> files;
  for (const FileLists& part : parts) {
    TESSERA_ASSIGN_OR_RETURN(files.emplace_back(), OpenPart(part, data, request));
    for (const TokenFile& file : files.back()) options.needs_positions |= options.Packs(file);
  }
  if (data.truncate() && !options.needs_positions && !request.validation && !request.shapes_only) {
    return BadInput("data.truncate is true, but nothing is packed. Set data.pack to true.");
  }
  Sources sources;
  for (size_t i = 0; i < parts.size(); ++i) {
    options.remark = parts[i].remark;
    if (data.shuffle() && !request.validation) options.shuffle_seed = parts[i].seed;
    TESSERA_ASSIGN_OR_RETURN(sources.emplace_back(), MakeTokenSource(std::move(files[i]), options));
  }
  return sources;
}

}  // namespace

Registry::SourceOrError TokensFrom(const config::Data& data, const SourceRequest& request) {
  if (Flatten(data.alignments()) != Flatten(config::Alignments())) {
    return BadInput("data.alignments is for an Evoformer, but this model reads tokens.");
  }
  return MixSources(
      request, [&](const std::vector<FileLists>& parts) { return OpenAll(parts, data, request); });
}

bool TrainsOnChats(const config::Data& data) {
  return std::ranges::any_of(FindTrainingFiles(data), [&](const std::string& name) {
    return HasChatCompanions(name, FileOptionsFrom(data));
  });
}

}  // namespace tessera

#include "trainer/families/token_data.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "autograd/ops/gpu.h"
#include "autograd/ops/launch.h"
#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/data/tokens/built_in_text.h"
#include "trainer/data/tokens/open_files.h"
#include "trainer/data/tokens/sidecars.h"
#include "trainer/data/tokens/token_source.h"
#include "trainer/families/data_files.h"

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

// The start offsets of the first examples in the first training file, as if each example were
// truncated to the length of a sample.
absl::StatusOr<std::vector<int64_t>> FirstStarts(const config::Data& data,
                                                 const SourceRequest& request) {
  constexpr int64_t kMaxExamples = 256;
  const std::vector<std::string> names = FindTrainingFiles(data);
  if (names.empty()) return absl::NotFoundError("");
  config::Source first;
  first.add_files(names[0]);
  TESSERA_ASSIGN_OR_RETURN(const TokenFiles files, Open(first, data, request));
  if (files.empty() || !files[0].examples) return absl::NotFoundError("");
  const TokenFile::Examples& examples = files[0].examples.value();
  TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> real,
                           examples.starts({0, std::min(examples.count, kMaxExamples) + 1}));
  std::vector<int64_t> starts = {0};
  for (size_t i = 1; i < real.size() && starts.back() < (1 << 24); ++i) {
    starts.push_back(starts.back() +
                     std::clamp<int64_t>(real[i] - real[i - 1], 2, data.sequence_length() + 1));
  }
  if (starts.size() == 1) return absl::NotFoundError("");
  return starts;
}

// A token file filled with zeros, for `plan`. The cost of attention on packed examples depends on
// their lengths, so real lengths are used if they can be read. Otherwise one example fills a
// sample.
TokenFile BlankFile(const config::Data& data, const SourceRequest& request) {
  std::vector<int64_t> all = {0, data.sequence_length() + 1};
  if (data.pack() && !request.validation && !request.wants_pairs) {
    const absl::StatusOr<std::vector<int64_t>> real = FirstStarts(data, request);
    if (real.ok()) all = *real;
    if (ops::CapabilityOf(at::kMeta) > 0) {
      ops::NoteAssumption(
          real.ok()
              ? "Packed examples are taken to be as long as the first file's first ones."
              : "No examples could be read, so each is taken to fill a sample, which is slowest.");
    }
  }
  if (request.wants_pairs) all = {0, all[1] / 2 + 1, all[1] + 1};
  const DataFile zeros = DataFile::InMemory("a blank", std::string(all.back(), '\0'));
  const auto starts = [all](Range examples) {
    return std::vector(all.begin() + examples.begin, all.begin() + examples.end);
  };
  return {.tokens = TokenArray(zeros, 0, all.back(), {}),
          .examples = {{zeros, std::ssize(all) - 1, starts}},
          .has_pairs = request.wants_pairs};
}

absl::StatusOr<TokenFiles> OpenPart(const FileLists& part, const config::Data& data,
                                    const SourceRequest& request) {
  if (request.shapes_only) return TokenFiles{BlankFile(data, request)};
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

absl::Status CheckPairs(const TokenFile& file, bool is_packed, const SourceRequest& request) {
  if (file.has_pairs && !request.wants_pairs) {
    return BadInput("These are pairs of chosen and rejected answers. Set loss { dpo {} }.");
  }
  if (request.wants_pairs && !file.has_pairs) {
    return BadInput(R"(loss.dpo needs records with "chosen" and "rejected", but )", file.name(),
                    " has none.");
  }
  if (!request.wants_pairs || is_packed) return absl::OkStatus();
  return BadInput("data.pack is false, but loss.dpo needs its pairs packed.");
}

absl::StatusOr<Sources> OpenAll(const std::vector<FileLists>& parts, const config::Data& data,
                                const SourceRequest& request) {
  TokenSourceOptions options{.sequence_length = data.sequence_length(),
                             .vocab_size = request.vocab_size,
                             .pack = data.has_pack() ? std::optional(data.pack()) : std::nullopt};
  if (data.truncate() && data.split()) {
    return BadInput("data.truncate and data.split are both true. Choose one.");
  }
  if (data.truncate()) options.long_examples = LongExamples::kTruncate;
  if (data.split()) options.long_examples = LongExamples::kSplit;
  std::vector<TokenFiles> files;
  for (const FileLists& part : parts) {
    TESSERA_ASSIGN_OR_RETURN(files.emplace_back(), OpenPart(part, data, request));
    for (const TokenFile& file : files.back()) {
      TESSERA_RETURN_IF_ERROR(CheckPairs(file, options.Packs(file), request));
      options.needs_positions |= options.Packs(file);
    }
  }
  if ((data.truncate() || data.split()) && !options.needs_positions && !request.validation &&
      !request.shapes_only) {
    return BadInput(data.split() ? "data.split" : "data.truncate",
                    " is true, but nothing is packed. Set data.pack to true.");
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
  config::Alignments alignments = data.alignments();
  // Every resumed run has this field, as its config cannot tell what a user's own model reads.
  alignments.clear_reader_version();
  if (Flatten(alignments) != Flatten(config::Alignments())) {
    return BadInput("data.alignments is for an Evoformer, but this model reads tokens.");
  }
  return MixSources(
      request, [&](const std::vector<FileLists>& parts) { return OpenAll(parts, data, request); });
}

bool TrainsOnChats(const config::Data& data) {
  return std::ranges::any_of(FindTrainingFiles(data), [&](const std::string& name) {
    return HasChatSidecars(name, FileOptionsFrom(data));
  });
}

}  // namespace tessera

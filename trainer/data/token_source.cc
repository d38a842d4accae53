#include "trainer/data/token_source.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <string>
#include <utility>

#include "parallel/status.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

class TokenSource final : public BatchSource {
 public:
  TokenSource(std::vector<TokenFile> files, TokenSourceOptions options)
      : files_(std::move(files)), options_(std::move(options)) {
    for (const TokenFile& file : files_) starts_.push_back(starts_.back() + SamplesIn(file));
  }

  int64_t size() const override { return starts_.back(); }
  int64_t tokens_per_sample() const override { return options_.sequence_length; }

  Batch Read(Range positions) const override {
    const int64_t length = options_.sequence_length;
    const at::Tensor rows = at::empty({positions.size(), length + 1}, at::kLong);
    auto* next = rows.data_ptr<int64_t>();
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t sample = options_.shuffle_seed
                                 ? ShuffledSample(position, size(), *options_.shuffle_seed)
                                 : position % size();
      const int64_t file = std::ranges::upper_bound(starts_, sample) - starts_.begin() - 1;
      next = std::ranges::copy(
                 files_[file].tokens.subspan((sample - starts_[file]) * length, length + 1), next)
                 .out;
    }
    return {{"tokens", rows.narrow(1, 0, length).contiguous()},
            {"targets", rows.narrow(1, 1, length).contiguous()}};
  }

  std::string Describe() const override {
    const int64_t unused =
        std::ranges::count(files_, 0, [this](const TokenFile& file) { return SamplesIn(file); });
    return absl::StrCat(files_.size() == 1 ? files_[0].name : absl::StrCat(files_.size(), " files"),
                        unused == 0 ? "" : absl::StrCat(" (", unused, " too short for a sample)"),
                        options_.remark);
  }

 private:
  int64_t SamplesIn(const TokenFile& file) const {
    return std::max<int64_t>(0, std::ssize(file.tokens) - 1) / options_.sequence_length;
  }

  std::vector<TokenFile> files_;
  TokenSourceOptions options_;
  std::vector<int64_t> starts_ = {0};  // The first sample of each file, and then their number.
};

absl::Status CheckVocabulary(const TokenFile& file, int64_t vocab_size) {
  if (vocab_size >= 256) return absl::OkStatus();
  const auto outside =
      std::ranges::find_if(file.tokens, [&](int64_t token) { return token >= vocab_size; });
  if (outside == file.tokens.end()) return absl::OkStatus();
  return BadInput(file.name, " has the token ", int{*outside}, " at offset ",
                  outside - file.tokens.begin(), ", but the model's vocab_size is ", vocab_size,
                  ". With 256, any byte is a token.");
}

}  // namespace

absl::StatusOr<std::unique_ptr<BatchSource>> MakeTokenSource(std::vector<TokenFile> files,
                                                             const TokenSourceOptions& options) {
  if (files.empty() || options.sequence_length < 1) {
    return BadInput("Samples need a file and a sequence length of at least 1.");
  }
  const TokenFile& longest = *std::ranges::max_element(
      files, {}, [](const TokenFile& file) { return file.tokens.size(); });
  if (std::ssize(longest.tokens) <= options.sequence_length) {
    return BadInput(longest.name, files.size() > 1 ? ", the longest file," : "", " has ",
                    longest.tokens.size(), " tokens, but a sample takes ",
                    options.sequence_length + 1,
                    ". Use more text or a smaller data.sequence_length.");
  }
  if (options.vocab_size) {
    for (const TokenFile& file : files) {
      TESSERA_RETURN_IF_ERROR(CheckVocabulary(file, *options.vocab_size));
    }
  }
  return std::make_unique<TokenSource>(std::move(files), options);
}

}  // namespace tessera

#include "trainer/data/token_source.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "models/layers/loss.h"
#include "parallel/status.h"
#include "trainer/data/packing.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

class TokenSource final : public BatchSource {
 public:
  TokenSource(std::vector<TokenFile> files, TokenSourceOptions options)
      : files_(std::move(files)), options_(std::move(options)) {}

  absl::Status Index() {
    for (const TokenFile& file : files_) {
      int64_t samples = std::max<int64_t>(0, file.tokens.size() - 1) / options_.sequence_length;
      if (options_.pack) {
        TESSERA_ASSIGN_OR_RETURN(
            packings_.emplace_back(),
            Packing::Create(file, options_.sequence_length, options_.truncate));
        samples = packings_.back().rows();
      }
      starts_.push_back(starts_.back() + samples);
    }
    return absl::OkStatus();
  }

  // Checks some tokens of each file, and sums them up. Checkpoints hold that sum, so which tokens
  // those are must never change.
  absl::Status SpotCheck() {
    const int64_t length = std::max<int64_t>(1024, (1 << 18) / std::ssize(files_));
    for (const TokenFile& file : files_) {
      std::vector<int64_t> seen = {file.tokens.size()};
      for (const Range spot : SpotChecks(file.tokens.size(), length)) {
        for (int64_t i = spot.begin; i < spot.end; ++i) {
          if (!IsInVocabulary(file.tokens[i])) return Outside(file, i);
          seen.push_back(file.IsTarget(i) ? file.tokens[i] : ~file.tokens[i]);
        }
      }
      checksum_ = absl::ExtendCrc32c(
          checksum_, {reinterpret_cast<const char*>(seen.data()), seen.size() * sizeof(int64_t)});
    }
    return absl::OkStatus();
  }

  int64_t size() const override { return starts_.back(); }
  int64_t tokens_per_sample() const override { return options_.sequence_length; }

  absl::StatusOr<Batch> Read(Range positions) const override {
    const int64_t length = options_.sequence_length;
    const int64_t count = positions.size() * length;
    Rows rows{std::vector<int64_t>(count), std::vector<int64_t>(count, kIgnoredTarget),
              std::vector<int64_t>(count)};
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t sample = options_.shuffle_seed
                                 ? ShuffledSample(position, size(), *options_.shuffle_seed)
                                 : position % size();
      const int64_t file = std::ranges::upper_bound(starts_, sample) - starts_.begin() - 1;
      const int64_t row = sample - starts_[file];
      rows.next = (position - positions.begin) * length;
      for (const Range example : options_.pack
                                     ? packings_[file].Row(row)
                                     : std::vector{Range{row * length, (row + 1) * length + 1}}) {
        TESSERA_RETURN_IF_ERROR(Add(files_[file], example, rows));
      }
    }
    const auto tensor = [&](const std::vector<int64_t>& values) {
      return at::tensor(values).view({positions.size(), length});
    };
    Batch batch = {{"tokens", tensor(rows.tokens)}, {"targets", tensor(rows.targets)}};
    if (options_.pack) batch["positions"] = tensor(rows.positions);
    return batch;
  }

  std::string Describe() const override {
    std::set<std::string> formats;
    int64_t unused = 0;
    int64_t truncated = 0;
    for (size_t i = 0; i < files_.size(); ++i) {
      const TokenFile& file = files_[i];
      if (starts_[i] == starts_[i + 1]) {
        ++unused;
      } else if (!file.format.empty()) {
        formats.insert(absl::StrCat(file.tokens.type().ToString(), ", ", file.format,
                                    file.mask ? ", with a label mask" : ""));
      }
      if (options_.pack) truncated += packings_[i].truncated();
    }
    std::vector<std::string> remarks(formats.begin(), formats.end());
    if (unused > 0) remarks.push_back(absl::StrCat(unused, " too short for a sample"));
    if (options_.pack) remarks.emplace_back("packed");
    if (truncated > 0) remarks.push_back(absl::StrCat(truncated, " examples truncated"));
    if (!options_.remark.empty()) remarks.push_back(options_.remark);
    return absl::StrCat(
        files_.size() == 1 ? files_[0].name() : absl::StrCat(files_.size(), " files"),
        remarks.empty() ? "" : " (" + absl::StrJoin(remarks, "; ") + ")");
  }

  std::string Identity() const override {
    return absl::StrFormat("%d samples in %d files, checksum %08x", size(), files_.size(),
                           static_cast<uint32_t>(checksum_));
  }

 private:
  struct Rows {
    std::vector<int64_t> tokens;
    std::vector<int64_t> targets;
    std::vector<int64_t> positions;
    int64_t next = 0;
  };

  bool IsInVocabulary(int64_t token) const {
    return token >= 0 && token < options_.vocab_size.value_or(std::numeric_limits<int64_t>::max());
  }

  absl::Status Outside(const TokenFile& file, int64_t index) const {
    const int64_t token = file.tokens[index];
    return BadInput(file.name(), " has the token ", token, " at offset ", index,
                    file.format.empty() ? ""
                                        : absl::StrCat(" (byte ", file.tokens.ByteOffsetOf(index),
                                                       ", as ", file.tokens.type().ToString(), ")"),
                    token < 0 ? ", but no id is negative."
                              : absl::StrCat(", but the model's vocab_size is ",
                                             options_.vocab_size.value_or(0), "."),
                    file.format.empty() ? " With 256, any byte is a token." : "");
  }

  absl::Status Add(const TokenFile& file, Range example, Rows& rows) const {
    for (int64_t i = example.begin; i < example.end; ++i) {
      const int64_t token = file.tokens[i];
      if (!IsInVocabulary(token)) return Outside(file, i);
      if (i > example.begin && file.IsTarget(i)) {
        rows.targets[rows.next - 1] = token;
      }
      if (i + 1 == example.end) break;
      rows.tokens[rows.next] = token;
      rows.positions[rows.next++] = i - example.begin;
    }
    return absl::OkStatus();
  }

  std::vector<TokenFile> files_;
  TokenSourceOptions options_;
  std::vector<Packing> packings_;
  std::vector<int64_t> starts_ = {0};  // The first sample of each file, and then their number.
  absl::crc32c_t checksum_{0};
};

}  // namespace

absl::StatusOr<std::unique_ptr<BatchSource>> MakeTokenSource(std::vector<TokenFile> files,
                                                             const TokenSourceOptions& options) {
  if (files.empty() || options.sequence_length < 1) {
    return BadInput("Samples need a file and a sequence length of at least 1.");
  }
  const TokenFile& longest = *std::ranges::max_element(
      files, {}, [](const TokenFile& file) { return file.tokens.size(); });
  if (!options.pack && longest.tokens.size() <= options.sequence_length) {
    return BadInput(longest.name(), files.size() > 1 ? ", the longest file," : "", " has ",
                    longest.tokens.size(), " tokens, but a sample takes ",
                    options.sequence_length + 1,
                    ". Use more text or a smaller data.sequence_length.");
  }
  const std::string name = longest.name();
  auto source = std::make_unique<TokenSource>(std::move(files), options);
  TESSERA_RETURN_IF_ERROR(source->SpotCheck());
  TESSERA_RETURN_IF_ERROR(source->Index());
  if (source->size() == 0) return BadInput(name, " has no example of two tokens or more.");
  return source;
}

}  // namespace tessera

#include "trainer/data/tokens/token_source.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "models/layers/loss.h"
#include "parallel/status.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

using Ids = std::vector<int64_t>;

absl::crc32c_t Extend(absl::crc32c_t checksum, const Ids& values) {
  return absl::ExtendCrc32c(
      checksum, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int64_t)});
}

// Bitwise-complements each id that is not a target, which makes it negative. `ids` are the file's
// tokens at `indices`.
absl::Status ApplyMask(const TokenFile& file, Range indices, Ids& ids) {
  if (!file.mask) return absl::OkStatus();
  TESSERA_ASSIGN_OR_RETURN(const Ids mask, file.mask->Read(indices));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (mask[i] == 0) ids[i] = ~ids[i];
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> Hash(const TokenFile& file, bool is_packed, const std::stop_token& stop) {
  absl::crc32c_t checksum{0};
  for (const Range some : Chunks({0, file.tokens.size()}, kChunkValues)) {
    if (stop.stop_requested()) return absl::CancelledError();
    TESSERA_ASSIGN_OR_RETURN(Ids ids, file.tokens.Read(some));
    TESSERA_RETURN_IF_ERROR(ApplyMask(file, some, ids));
    checksum = Extend(checksum, ids);
  }
  for (const Range some : Chunks({0, is_packed ? file.examples.value().count : 0}, kChunkValues)) {
    TESSERA_ASSIGN_OR_RETURN(const Ids starts, file.examples.value().starts(some));
    checksum = Extend(checksum, starts);
  }
  return static_cast<uint32_t>(checksum);
}

class TokenSource final : public BatchSource {
 public:
  TokenSource(std::vector<TokenFile> files, TokenSourceOptions options)
      : files_(std::make_shared<const std::vector<TokenFile>>(std::move(files))),
        options_(std::move(options)) {}

  absl::Status Index() {
    for (size_t i = 0; i < files_->size(); ++i) {
      const TokenFile& file = files_->at(i);
      int64_t samples = std::max<int64_t>(0, file.tokens.size() - 1) / options_.sequence_length;
      if (options_.Packs(file)) {
        TESSERA_ASSIGN_OR_RETURN(
            packings_[i], Packing::Create(file, options_.sequence_length, options_.long_examples));
        samples = packings_[i].rows();
      }
      starts_.push_back(starts_.back() + samples);
    }
    return absl::OkStatus();
  }

  // Validates and checksums a sample of each file's tokens. Checkpoints store that checksum, so the
  // choice of tokens must never change.
  absl::Status SpotCheck() {
    const int64_t length = std::max<int64_t>(1024, (1 << 18) / std::ssize(*files_));
    for (const TokenFile& file : *files_) {
      checksum_ = Extend(checksum_, {file.tokens.size()});
      for (const Range spot : SpotChecks(file.tokens.size(), length)) {
        TESSERA_ASSIGN_OR_RETURN(const Ids ids, ReadChecked(file, spot));
        checksum_ = Extend(checksum_, ids);
      }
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
      rows.next = (position - positions.begin) * length;
      TESSERA_RETURN_IF_ERROR(AddRow(file, sample - starts_[file], rows));
    }
    const auto tensor = [&](const std::vector<int64_t>& values) {
      return at::tensor(values).view({positions.size(), length});
    };
    Batch batch = {{"tokens", tensor(rows.tokens)}, {"targets", tensor(rows.targets)}};
    if (HasPositions()) batch["positions"] = tensor(rows.positions);
    return batch;
  }

  // A row's padding follows its last token that has a target or is not the first of an example.
  std::optional<int64_t> CountPadding(const Batch& batch) const override {
    if (!HasPositions()) return std::nullopt;
    const auto positions = batch.at("positions").accessor<int64_t, 2>();
    const auto targets = batch.at("targets").accessor<int64_t, 2>();
    int64_t padding = 0;
    for (int64_t row = 0; row < positions.size(0); ++row) {
      for (int64_t i = positions.size(1) - 1;
           i >= 0 && positions[row][i] == 0 && targets[row][i] == kIgnoredTarget; --i) {
        ++padding;
      }
    }
    return padding;
  }

  bool tokens_are_bytes() const override {
    return std::ranges::all_of(*files_, [](const TokenFile& file) { return file.format.empty(); });
  }

  std::string Describe() const override {
    std::set<std::string> formats;
    int64_t unused = 0;
    for (size_t i = 0; i < files_->size(); ++i) {
      const TokenFile& file = files_->at(i);
      if (starts_[i] == starts_[i + 1]) {
        ++unused;
      } else if (!file.format.empty()) {
        formats.insert(absl::StrCat(file.tokens.type().ToString(), ", ", file.format,
                                    file.mask ? ", with a label mask" : ""));
      }
    }
    int64_t too_long = 0;
    int64_t used = 0;
    int64_t places = 0;
    for (const auto& [file, packing] : packings_) {
      too_long += packing.too_long();
      used += packing.used_places();
      places += packing.rows() * options_.sequence_length;
    }
    std::vector<std::string> remarks(formats.begin(), formats.end());
    if (unused > 0) remarks.push_back(absl::StrCat(unused, " too short for a sample"));
    if (packings_.size() == files_->size()) {
      remarks.emplace_back("packed");
    } else if (!packings_.empty()) {
      remarks.push_back(absl::StrCat(packings_.size(), " packed"));
    }
    if (places > 0) remarks.push_back(absl::StrCat(100 * used / places, "% full"));
    if (too_long > 0) {
      const bool splits = options_.long_examples == LongExamples::kSplit;
      remarks.push_back(absl::StrCat(too_long, " examples ", splits ? "split" : "truncated"));
    }
    if (!options_.remark.empty()) remarks.push_back(options_.remark);
    return absl::StrCat(
        files_->size() == 1 ? files_->front().name() : absl::StrCat(files_->size(), " files"),
        remarks.empty() ? "" : " (" + absl::StrJoin(remarks, "; ") + ")");
  }

  std::string Identity() const override {
    return absl::StrFormat("%d samples in %d files, checksum %08x", size(), files_->size(),
                           static_cast<uint32_t>(checksum_));
  }

  std::vector<FileSet> Files() const override {
    std::vector<FileSet> sets;
    for (size_t i = 0; i < files_->size(); ++i) {
      const TokenFile& file = files_->at(i);
      const bool is_packed = packings_.contains(i);
      FileSet& set = sets.emplace_back(std::vector{file.tokens.file()});
      if (file.mask) set.files.push_back(file.mask->file());
      if (is_packed) set.files.push_back(file.examples.value().source);
      set.hash = [files = files_, i, is_packed](const std::stop_token& stop) {
        return Hash(files->at(i), is_packed, stop);
      };
    }
    return sets;
  }

 private:
  struct Rows {
    std::vector<int64_t> tokens;
    std::vector<int64_t> targets;
    std::vector<int64_t> positions;
    int64_t next = 0;
  };

  bool HasPositions() const { return !packings_.empty() || options_.needs_positions; }

  bool IsInVocabulary(int64_t token) const {
    return token >= 0 && token < options_.vocab_size.value_or(std::numeric_limits<int64_t>::max());
  }

  absl::Status Outside(const TokenFile& file, int64_t index, int64_t token) const {
    return BadInput(file.name(), " has the token ", token, " at offset ", index,
                    file.format.empty() ? ""
                                        : absl::StrCat(" (byte ", file.tokens.ByteOffsetOf(index),
                                                       ", as ", file.tokens.type().ToString(), ")"),
                    token < 0 ? ", but no id is negative."
                              : absl::StrCat(", but the model's vocab_size is ",
                                             options_.vocab_size.value_or(0), "."),
                    file.format.empty() ? " With 256, any byte is a token." : "");
  }

  // Reads ids and checks them against the vocabulary. Masked ids are complemented, as by ApplyMask.
  absl::StatusOr<Ids> ReadChecked(const TokenFile& file, Range indices) const {
    TESSERA_ASSIGN_OR_RETURN(Ids ids, file.tokens.Read(indices));
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (!IsInVocabulary(ids[i])) return Outside(file, indices.begin + i, ids[i]);
    }
    TESSERA_RETURN_IF_ERROR(ApplyMask(file, indices, ids));
    return ids;
  }

  absl::Status AddRow(size_t file, int64_t row, Rows& rows) const {
    const int64_t length = options_.sequence_length;
    std::vector<Range> examples = {{row * length, (row + 1) * length + 1}};
    if (const auto packing = packings_.find(file); packing != packings_.end()) {
      TESSERA_ASSIGN_OR_RETURN(examples, packing->second.Row(row));
    }
    const Range all{examples.front().begin, examples.back().end};
    TESSERA_ASSIGN_OR_RETURN(const Ids ids, ReadChecked(files_->at(file), all));
    for (const Range example : examples) {
      for (int64_t i = example.begin; i + 1 < example.end; ++i, ++rows.next) {
        const int64_t token = ids.at(i - all.begin);
        const int64_t target = ids.at(i + 1 - all.begin);
        rows.tokens[rows.next] = token < 0 ? ~token : token;
        rows.targets[rows.next] = target < 0 ? kIgnoredTarget : target;
        rows.positions[rows.next] = i - example.begin;
      }
    }
    return absl::OkStatus();
  }

  std::shared_ptr<const std::vector<TokenFile>> files_;  // Shared with the hash callbacks.
  TokenSourceOptions options_;
  std::map<size_t, Packing> packings_;  // By file.
  std::vector<int64_t> starts_ = {0};   // Each file's first sample, then the total.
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
  const auto is_packed = [&](const TokenFile& file) { return options.Packs(file); };
  if (std::ranges::none_of(files, is_packed) && longest.tokens.size() <= options.sequence_length) {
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

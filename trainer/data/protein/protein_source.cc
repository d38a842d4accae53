#include "trainer/data/protein/protein_source.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "autograd/random.h"
#include "models/evoformer/features.h"
#include "models/layers/loss.h"
#include "parallel/status.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

// Proteins are cached until they take this many bytes. An epoch visits each protein once, so
// eviction would gain nothing.
constexpr int64_t kCacheBytes = int64_t{256} << 20;

int64_t BytesOf(const Protein& protein) {
  return std::ssize(protein.alignment) *
             static_cast<int64_t>(sizeof(AlignedRow) + 2 * protein.alignment[0].residues.size()) +
         static_cast<int64_t>(protein.positions.size() * sizeof(Positions::value_type));
}

void FillDistanceBins(const Positions& positions, Range crop, const at::Tensor& target) {
  auto bins = target.accessor<int64_t, 2>();
  for (int64_t i = 0; i < crop.size(); ++i) {
    for (int64_t j = 0; j < crop.size(); ++j) {
      const auto& a = positions[crop.begin + i];
      const auto& b = positions[crop.begin + j];
      if (!a || !b) continue;
      const double distance = std::hypot((*a)[0] - (*b)[0], (*a)[1] - (*b)[1], (*a)[2] - (*b)[2]);
      bins[i][j] = static_cast<int64_t>(
          std::clamp<double>(std::ceil((distance - kFirstEdge) / kBinWidth), 0, kDistanceBins - 1));
    }
  }
}

class ProteinSource final : public BatchSource {
 public:
  ProteinSource(Proteins proteins, const ProteinSourceOptions& options)
      : proteins_(std::move(proteins)), options_(options) {}

  int64_t size() const override { return std::ssize(proteins_.readers) * options_.draws; }
  int64_t tokens_per_sample() const override { return options_.sequences * options_.residues; }

  absl::StatusOr<Batch> Read(Range positions) const override {
    const std::vector<int64_t> shape = {positions.size(), options_.sequences, options_.residues};
    Batch batch = {
        {"msa", at::full(shape, kGap, at::kLong)},
        {"deletions", at::zeros(shape, at::kLong)},
        {"msa_mask", at::zeros(shape, at::kBool)},
        {"msa_targets", at::full(shape, kIgnoredTarget, at::kLong)},
        {"distance_bins", at::full({positions.size(), options_.residues, options_.residues},
                                   kIgnoredTarget, at::kLong)}};
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t sample =
          options_.shuffle ? ShuffledSample(position, size(), options_.seed) : position % size();
      TESSERA_ASSIGN_OR_RETURN(const std::shared_ptr<const Protein> protein,
                               Get(sample / options_.draws));
      Fill(*protein, position, batch, position - positions.begin);
    }
    return batch;
  }

  std::string Describe() const override {
    return absl::StrFormat("%s (as %d sequences x %d residues)", proteins_.description,
                           options_.sequences, options_.residues);
  }

  std::string Identity() const override {
    return absl::StrFormat("a list of %d, checksum %08x", proteins_.readers.size(),
                           proteins_.checksum);
  }

  std::vector<FileSet> Files() const override { return proteins_.files; }

 private:
  absl::StatusOr<std::shared_ptr<const Protein>> Get(int64_t number) const {
    if (const auto known = cache_.find(number); known != cache_.end()) return known->second;
    TESSERA_ASSIGN_OR_RETURN(Protein read, proteins_.readers[number]());
    if (!proteins_.files.empty()) {
      for (const DataFile& file : proteins_.files[number].files) {
        TESSERA_RETURN_IF_ERROR(file.CheckUnchanged());
      }
    }
    auto protein = std::make_shared<const Protein>(std::move(read));
    if (cached_bytes_ < kCacheBytes) {
      cached_bytes_ += BytesOf(*protein);
      cache_[number] = protein;
    }
    return protein;
  }

  // Returns element `place` of a random permutation of [0, count), which is specific to the sample
  // at `position` and to `purpose`.
  int64_t Draw(int64_t position, int64_t place, int64_t count, uint64_t purpose) const {
    return ShuffledSample(position * count + place, count, options_.seed ^ (purpose << 56));
  }

  void Fill(const Protein& protein, int64_t position, const Batch& batch, int64_t slot) const {
    const Alignment& alignment = protein.alignment;
    const int64_t columns = std::ssize(alignment[0].residues);
    const int64_t width = std::min(columns, options_.residues);
    const int64_t start = Draw(position, 0, columns - width + 1, /*purpose=*/1);
    const Box all = Sharding({options_.sequences, options_.residues}).LocalBox();
    const at::Tensor chances = RandomUniform(
        {options_.seed, "hidden residues", static_cast<uint64_t>(position)}, all, {0, all.Numel()});

    auto* const msa = batch.at("msa")[slot].data_ptr<int64_t>();
    auto* const deletions = batch.at("deletions")[slot].data_ptr<int64_t>();
    auto* const mask = batch.at("msa_mask")[slot].data_ptr<bool>();
    auto* const targets = batch.at("msa_targets")[slot].data_ptr<int64_t>();
    for (int64_t i = 0; i < std::min(std::ssize(alignment), options_.sequences); ++i) {
      const AlignedRow& row =
          alignment[i == 0 ? 0
                           : 1 + Draw(position, i - 1, std::ssize(alignment) - 1, /*purpose=*/2)];
      for (int64_t j = 0; j < width; ++j) {
        const int64_t cell = i * options_.residues + j;
        const bool hidden = i > 0 && chances.data_ptr<float>()[cell] < options_.hidden_fraction;
        const auto residue = static_cast<uint8_t>(row.residues[start + j]);
        mask[cell] = true;
        msa[cell] = hidden ? kHiddenResidue : residue;
        if (hidden) {
          targets[cell] = residue;
        } else {
          deletions[cell] = row.deletions[start + j];
        }
      }
    }
    if (!protein.positions.empty()) {
      FillDistanceBins(protein.positions, {start, start + width}, batch.at("distance_bins")[slot]);
    }
  }

  Proteins proteins_;
  ProteinSourceOptions options_;
  mutable std::map<int64_t, std::shared_ptr<const Protein>> cache_;
  mutable int64_t cached_bytes_ = 0;
};

}  // namespace

std::unique_ptr<BatchSource> MakeProteinSource(Proteins proteins,
                                               const ProteinSourceOptions& options) {
  return std::make_unique<ProteinSource>(std::move(proteins), options);
}

}  // namespace tessera

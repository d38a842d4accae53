#include "trainer/data/protein/protein_source.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "parallel/status.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

// Proteins are cached until they take this many bytes. An epoch visits each protein once, so
// eviction would gain nothing.
constexpr int64_t kCacheBytes = int64_t{256} << 20;

int64_t BytesOf(const Protein& protein) {
  size_t bytes = 0;
  const auto add = [&](const Chain& chain) {
    bytes += chain.positions.size() * sizeof(Positions::value_type) +
             (chain.atoms.defined() ? chain.atoms.nbytes() : 0);
  };
  add(protein.structure);
  std::ranges::for_each(protein.templates, add);
  for (const AlignedRow& row : protein.alignment) {
    bytes += sizeof(row) + row.residues.size() + row.insertions.size() * sizeof(row.insertions[0]);
  }
  return static_cast<int64_t>(bytes);
}

class ProteinSource final : public BatchSource {
 public:
  ProteinSource(Proteins proteins, const ProteinSourceOptions& options)
      : proteins_(std::move(proteins)), options_(options) {}

  int64_t size() const override { return std::ssize(proteins_.readers) * options_.draws; }
  int64_t tokens_per_sample() const override {
    return options_.samples.sequences * options_.samples.residues;
  }

  absl::StatusOr<Batch> Read(Range positions) const override {
    Batch batch = BlankBatch(positions.size(), options_.samples);
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t sample = options_.shuffle
                                 ? ShuffledSample(position, size(), options_.samples.seed)
                                 : position % size();
      TESSERA_ASSIGN_OR_RETURN(const std::shared_ptr<const Protein> protein,
                               Get(sample / options_.draws));
      FillSample(*protein, position, options_.samples, SampleOf(batch, position - positions.begin));
    }
    return batch;
  }

  std::string Describe() const override {
    return absl::StrFormat("%s (as %d sequences x %d residues)", proteins_.description,
                           options_.samples.sequences, options_.samples.residues);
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

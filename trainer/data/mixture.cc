#include "trainer/data/mixture.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "parallel/status.h"

namespace tessera {
namespace {

constexpr const char* kSeparator = " + ";

// Divides a stream's positions among weighted sources. It bisects: the first half of the sources
// gets its weighted share of the positions so far, rounded, and each half is divided in the same
// way. The order of samples is part of a run's result, so this must never change.
class Interleaving {
 public:
  explicit Interleaving(const std::vector<double>& weights) {
    const double largest = std::ranges::max(weights);
    for (const double weight : weights) {
      edges_.push_back(edges_.back() + std::max(1LL, std::llround(weight / largest * 0x1p40)));
    }
  }

  // Returns the source that `position` falls in, and the position within that source.
  std::pair<size_t, int64_t> Locate(int64_t position) const {
    size_t first = 0;
    for (size_t end = edges_.size() - 1; end - first > 1;) {
      const int64_t before = FirstHalfOf(first, end, position);
      if (FirstHalfOf(first, end, position + 1) > before) {
        end = (first + end) / 2;
        position = before;
      } else {
        first = (first + end) / 2;
        position -= before;
      }
    }
    return {first, position};
  }

  // How many of the first `count` positions fall in `source`.
  int64_t CountIn(size_t source, int64_t count) const {
    for (size_t first = 0, end = edges_.size() - 1; end - first > 1;) {
      const size_t middle = (first + end) / 2;
      const int64_t half = FirstHalfOf(first, end, count);
      count = source < middle ? half : count - half;
      (source < middle ? end : first) = middle;
    }
    return count;
  }

  double ShareOf(size_t source) const {
    return static_cast<double>(edges_[source + 1] - edges_[source]) /
           static_cast<double>(edges_.back());
  }

 private:
  int64_t FirstHalfOf(size_t first, size_t end, int64_t count) const {
    const int64_t all = edges_[end] - edges_[first];
    return static_cast<int64_t>(
        (absl::int128(count) * (edges_[(first + end) / 2] - edges_[first]) + all / 2) / all);
  }

  std::vector<int64_t> edges_ = {0};  // The running sum of the weights, as integers.
};

std::vector<double> WeightsOf(const std::vector<WeightedSource>& sources) {
  std::vector<double> weights;
  weights.reserve(sources.size());
  for (const auto& [source, weight] : sources) weights.push_back(weight);
  return weights;
}

class Mixture final : public BatchSource {
 public:
  explicit Mixture(std::vector<WeightedSource> sources)
      : sources_(std::move(sources)), order_(WeightsOf(sources_)), starts_(sources_.size()) {
    for (const auto& [source, weight] : sources_) size_ += source->size();
  }

  void ContinueAt(int64_t position, std::vector<int64_t> starts) {
    first_position_ = position;
    starts_ = std::move(starts);
  }

  std::optional<int64_t> CountPadding(const Batch& batch) const override {
    return sources_[0].source->CountPadding(batch);
  }

  int64_t size() const override { return size_; }
  int64_t tokens_per_sample() const override { return sources_[0].source->tokens_per_sample(); }

  absl::StatusOr<Batch> Read(Range positions) const override {
    if (positions.size() == 0) return sources_[0].source->Read({});
    std::map<std::string, std::vector<at::Tensor>> samples;
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const auto [source, taken] = order_.Locate(position - first_position_);
      const int64_t own = starts_[source] + taken;
      TESSERA_ASSIGN_OR_RETURN(const Batch sample, sources_[source].source->Read({own, own + 1}));
      for (const auto& [name, tensor] : sample) samples[name].push_back(tensor);
    }
    Batch batch;
    for (const auto& [name, tensors] : samples) batch[name] = at::cat(tensors);
    return batch;
  }

  std::string Describe() const override { return List(&BatchSource::Describe); }
  std::string Identity() const override { return List(&BatchSource::Identity); }

  std::vector<FileSet> Files() const override {
    std::vector<FileSet> all;
    for (const auto& [source, weight] : sources_) {
      std::ranges::move(source->Files(), std::back_inserter(all));
    }
    return all;
  }

  std::vector<const BatchSource*> Parts() const override {
    std::vector<const BatchSource*> parts;
    parts.reserve(sources_.size());
    for (const auto& [source, weight] : sources_) parts.push_back(source.get());
    return parts;
  }

 private:
  std::string List(std::string (BatchSource::*text)() const) const {
    if (sources_.size() == 1) return (*sources_[0].source.*text)();
    std::vector<std::string> parts;
    parts.reserve(sources_.size());
    for (size_t i = 0; i < sources_.size(); ++i) {
      parts.push_back(
          absl::StrFormat("%.4g%% %s", 100 * order_.ShareOf(i), (*sources_[i].source.*text)()));
    }
    return absl::StrJoin(parts, kSeparator);
  }

  std::vector<WeightedSource> sources_;
  Interleaving order_;
  int64_t size_ = 0;
  int64_t first_position_ = 0;
  std::vector<int64_t> starts_;  // Each source's position at `first_position_`.
};

}  // namespace

std::unique_ptr<BatchSource> Mix(std::vector<WeightedSource> sources) {
  if (sources.size() == 1) return std::move(sources[0].source);
  return std::make_unique<Mixture>(std::move(sources));
}

std::unique_ptr<BatchSource> Continue(std::unique_ptr<BatchSource> source, int64_t position,
                                      std::vector<int64_t> starts) {
  if (dynamic_cast<Mixture*>(source.get()) == nullptr) {
    std::vector<WeightedSource> alone;
    alone.push_back({std::move(source)});
    source = std::make_unique<Mixture>(std::move(alone));
  }
  dynamic_cast<Mixture&>(*source).ContinueAt(position, std::move(starts));
  return source;
}

std::vector<int64_t> SharesOf(const std::vector<double>& weights, int64_t count) {
  const Interleaving order(weights);
  std::vector<int64_t> shares(weights.size());
  for (size_t i = 0; i < shares.size(); ++i) shares[i] = order.CountIn(i, count);
  return shares;
}

std::vector<std::string> SplitIdentity(const std::string& identity, size_t sources) {
  if (sources == 1) return {identity};
  std::vector<std::string> parts = absl::StrSplit(identity, kSeparator);
  for (std::string& part : parts) part.erase(0, part.find(' ') + 1);
  parts.resize(sources);
  return parts;
}

}  // namespace tessera

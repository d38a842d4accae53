#include "trainer/data/mixture.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <string>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "parallel/status.h"

namespace tessera {
namespace {

class Mixture final : public BatchSource {
 public:
  explicit Mixture(std::vector<WeightedSource> sources) : sources_(std::move(sources)) {
    const double largest = std::ranges::max_element(sources_, {}, &WeightedSource::weight)->weight;
    for (const auto& [source, weight] : sources_) {
      edges_.push_back(edges_.back() + std::max(1LL, std::llround(weight / largest * 0x1p40)));
      size_ += source->size();
    }
  }

  int64_t size() const override { return size_; }
  int64_t tokens_per_sample() const override { return sources_[0].source->tokens_per_sample(); }

  absl::StatusOr<Batch> Read(Range positions) const override {
    if (positions.size() == 0) return sources_[0].source->Read({});
    std::map<std::string, std::vector<at::Tensor>> samples;
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const auto [source, own] = Locate(position);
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
  // Returns the source that `position` falls in, and the position within that source. It bisects:
  // the first half of the sources gets its weighted share of the positions so far, rounded, and
  // each half is divided in the same way. The order of samples is part of a run's result, so this
  // must never change.
  std::pair<size_t, int64_t> Locate(int64_t position) const {
    size_t first = 0;
    for (size_t end = sources_.size(); end - first > 1;) {
      const size_t middle = (first + end) / 2;
      const int64_t all = edges_[end] - edges_[first];
      const auto share = [&](int64_t count) {
        return static_cast<int64_t>(
            (absl::int128(count) * (edges_[middle] - edges_[first]) + all / 2) / all);
      };
      const int64_t before = share(position);
      if (share(position + 1) > before) {
        end = middle;
        position = before;
      } else {
        first = middle;
        position -= before;
      }
    }
    return {first, position};
  }

  std::string List(std::string (BatchSource::*text)() const) const {
    std::vector<std::string> parts;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const double share =
          static_cast<double>(edges_[i + 1] - edges_[i]) / static_cast<double>(edges_.back());
      parts.push_back(absl::StrFormat("%.4g%% %s", 100 * share, (*sources_[i].source.*text)()));
    }
    return absl::StrJoin(parts, " + ");
  }

  std::vector<WeightedSource> sources_;
  std::vector<int64_t> edges_ = {0};  // The running sum of the weights, as integers.
  int64_t size_ = 0;
};

}  // namespace

std::unique_ptr<BatchSource> Mix(std::vector<WeightedSource> sources) {
  if (sources.size() == 1) return std::move(sources[0].source);
  return std::make_unique<Mixture>(std::move(sources));
}

}  // namespace tessera

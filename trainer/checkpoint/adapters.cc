#include "trainer/checkpoint/adapters.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <cmath>
#include <utility>

#include "parallel/status.h"

namespace tessera {
namespace {

struct AdaptedWeight {
  static AdaptedWeight Of(const StoredTensors& stored, const std::string& layer, double scale) {
    return {stored.tensors.at(layer + ".weight"), stored.tensors.at(layer + kAdapterA),
            stored.tensors.at(layer + kAdapterB), scale};
  }

  at::ScalarType dtype() const { return at::toOpMathType(weight.dtype); }

  // That part of the weight, and of its update.
  absl::StatusOr<std::pair<at::Tensor, at::Tensor>> Read(const StoredTensor::Ranges& part) const {
    const Range rank{0, a.shape[0]};
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, weight.Read(part));
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor rows, b.Read({part[0], rank}));
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor columns, a.Read({rank, part[1]}));
    return std::pair(values.to(dtype()), (rows.to(dtype()) * scale).mm(columns.to(dtype())));
  }

  StoredTensor weight;
  StoredTensor a;
  StoredTensor b;
  double scale;
};

}  // namespace

std::vector<std::string> AdaptedLayers(const StoredTensors& stored) {
  std::vector<std::string> layers;
  for (const auto& [name, tensor] : stored.tensors) {
    if (!name.ends_with(kAdapterA)) continue;
    const std::string layer = name.substr(0, name.size() - std::string_view(kAdapterA).size());
    if (stored.tensors.contains(layer + kAdapterB)) layers.push_back(layer);
  }
  return layers;
}

void MergeAdapters(StoredTensors& stored, double scale) {
  for (const std::string& layer : AdaptedLayers(stored)) {
    if (!stored.tensors.contains(layer + ".weight")) continue;  // The loader reports that.
    const AdaptedWeight adapted = AdaptedWeight::Of(stored, layer, scale);
    stored.tensors[layer + ".weight"] = StoredTensor::Computed(
        adapted.dtype(), adapted.weight.shape,
        [adapted](const StoredTensor::Ranges& part) -> absl::StatusOr<at::Tensor> {
          TESSERA_ASSIGN_OR_RETURN(const auto both, adapted.Read(part));
          return both.first + both.second;
        });
    stored.tensors.erase(layer + kAdapterA);
    stored.tensors.erase(layer + kAdapterB);
  }
}

absl::StatusOr<double> LossFromRounding(const StoredTensors& stored, double scale,
                                        at::ScalarType dtype) {
  double error = 0;
  double size = 0;
  for (const std::string& layer : AdaptedLayers(stored)) {
    const AdaptedWeight adapted = AdaptedWeight::Of(stored, layer, scale);
    const std::vector<int64_t>& shape = adapted.weight.shape;
    for (const Range rows : Chunks({0, shape[0]}, CeilDiv(kChunkElements, shape[1]))) {
      TESSERA_ASSIGN_OR_RETURN(const auto both, adapted.Read({rows, {0, shape[1]}}));
      const auto& [weight, update] = both;
      const auto rounded = [&](const at::Tensor& x) { return x.to(dtype).to(adapted.dtype()); };
      error += (rounded(weight + update) - rounded(weight) - update).square().sum().item<double>();
      size += update.square().sum().item<double>();
    }
  }
  return size > 0 ? std::sqrt(error / size) : 0;
}

}  // namespace tessera

// Converts between a family's stored tensors and the decoder's parameters, in both directions. No
// values are read: the results are views.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "models/llama/options.h"
#include "trainer/checkpoint/tensor_views.h"

namespace tessera {

using TensorMap = std::map<std::string, StoredTensor>;

// One step of a conversion. Either function may be null. `to_ours` leaves a tensor of an unexpected
// shape as it is, for the loader to report.
struct Conversion {
  std::function<void(TensorMap&)> to_ours;
  std::function<void(TensorMap&)> to_theirs;
};
// In the order of import. Export runs them backwards.
using Conversions = std::vector<Conversion>;

// Each pair is their pattern and ours, in which * stands for any text. The first match applies.
Conversion Renaming(const std::vector<std::pair<std::string, std::string>>& patterns);

// On import, leaves out the tensors that match a pattern.
Conversion Dropping(std::vector<std::string> patterns);

// Transposes the matrices that match a pattern.
Conversion Transposing(std::vector<std::string> patterns);

// Their tensor whose name ends in `fused` is ours that end in the `parts`, which have these sizes
// of dim 0. Their rows are in `groups`, each of which has its share of every part in turn.
Conversion Splitting(std::string fused, std::vector<std::pair<std::string, int64_t>> parts,
                     int64_t groups = 1);

// The experts as most families store them: under "mlp", with the names of a feed-forward network.
// Import also takes all experts fused into "gate_up_proj" and "down_proj".
Conversion ExpertsUnderMlp(const LlamaOptions& options);

// Helpers for a family's own conversions.

// What precedes `suffix` in each name that ends with it.
std::vector<std::string> StemsOf(const TensorMap& tensors, const std::string& suffix);
// Removes a tensor, and returns it.
StoredTensor Take(TensorMap& tensors, const std::string& name);
bool HasShape(const TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape);

}  // namespace tessera

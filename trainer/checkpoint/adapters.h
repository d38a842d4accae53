// LoRA adapters among stored tensors. The layer NAME has the weight "NAME.weight" [out, in], and
// its adapter the factors "NAME.lora_A.weight" [rank, in] and "NAME.lora_B.weight" [out, rank].
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

inline constexpr const char* kAdapterA = ".lora_A.weight";
inline constexpr const char* kAdapterB = ".lora_B.weight";

inline bool IsAdapterFactor(std::string_view name) {
  return name.ends_with(kAdapterA) || name.ends_with(kAdapterB);
}

// The names of the layers that have both factors.
std::vector<std::string> AdaptedLayers(const StoredTensors& stored);

// The functions below need absolute paths: see StoredTensors::UseAbsolutePaths.

// Removes the adapters, and adds scale * B * A to their layers' weights, in at least float32. The
// sums are computed as they are read.
void MergeAdapters(StoredTensors& stored, double scale);

// How much of the adapters' update is lost if the merged weights are stored in `dtype`: the norm of
// the error in the update, over the update's norm. It is 1 if all is rounded away.
absl::StatusOr<double> LossFromRounding(const StoredTensors& stored, double scale,
                                        at::ScalarType dtype);

}  // namespace tessera

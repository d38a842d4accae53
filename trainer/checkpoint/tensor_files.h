// Writes the safetensors files of a checkpoint, a chunk at a time.
//
// Both functions are collectives. `values` has a flat tensor, of any device and dtype, for each
// piece in `plan.own`. On the first rank, the files and tensors are recorded in `manifest`.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "parallel/group.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/write_plan.h"

namespace tessera {

// Each rank that has pieces writes them to a file of its own.
absl::Status WriteFileForEachRank(const Group& group, const WritePlan& plan,
                                  const std::vector<at::Tensor>& values, Manifest& manifest);

// The ranks send their pieces to the first, which writes whole tensors.
absl::Status WriteOneFile(const Group& group, const WritePlan& plan,
                          const std::vector<at::Tensor>& values, Manifest& manifest);

}  // namespace tessera

// A module's parameters, sorted into buckets, and the state that all passes over them share.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "trainer/data_parallel/bucket.h"
#include "trainer/data_parallel/options.h"
#include "trainer/data_parallel/reducer.h"

namespace tessera {

class BackwardPass;

struct Units {
  struct Part {
    std::shared_ptr<Bucket> bucket;
    std::shared_ptr<Reducer> reducer;
  };

  // Parameters share a bucket if the same units use them, and they agree in dtype, in device, in
  // being frozen and in being whole on every rank of the model group. It is a collective.
  Units(const torch::nn::Module& module, const std::vector<std::vector<at::Tensor>>& units,
        DataParallelGroups groups, const DataParallelOptions& options);

  // Where small tensors for collectives belong.
  at::Device device() const {
    return parts.empty() ? at::kCPU : parts[0].bucket->master().device();
  }

  // Gives every data-parallel rank the first one's buffers.
  void SyncBuffers() const;

  DataParallelGroups groups;
  bool forward_prefetch;
  std::vector<Part> parts;
  std::vector<std::vector<size_t>> parts_of_unit;
  Shards buffers;
  std::weak_ptr<BackwardPass> running;  // The pass whose weights are bound for backward.
};

}  // namespace tessera

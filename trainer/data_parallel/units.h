// A module's parameters, sorted into buckets, and the state that all passes over them share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <torch/nn/module.h>

#include <deque>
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
    bool in_fp8 = false;
  };

  // Parameters share a bucket if the same units use them, and they agree in dtype, in device, in
  // how they are gathered, in being frozen and in being whole on every rank of the model group. It
  // is a collective.
  Units(const torch::nn::Module& module, const std::vector<std::vector<at::Tensor>>& units,
        DataParallelGroups groups, DataParallelOptions options);

  // Where the module computes, and small tensors for collectives belong.
  at::Device device() const { return parts.empty() ? at::kCPU : parts[0].bucket->device(); }

  // From the weights as they are now, with one collective on each group for all parts.
  void RefreshFp8Scales() const;

  // For the parts of a unit, within `limit_all_gathers`.
  void StartGather(const std::vector<size_t>& some);
  void Release(const std::vector<size_t>& some);

  // Gives every data-parallel rank the first one's buffers.
  void SyncBuffers() const;

  DataParallelGroups groups;
  DataParallelOptions options;
  std::vector<Part> parts;
  std::vector<std::vector<size_t>> parts_of_unit;
  Shards buffers;
  std::weak_ptr<BackwardPass> running;  // The pass whose weights are bound for backward.
  std::deque<c10::Event> releases;      // Those that the device may not have reached.
};

}  // namespace tessera

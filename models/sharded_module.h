// A module whose parameters know their part of a whole tensor, and how it starts out.
//
//   auto layer = std::make_shared<ColumnParallelLinear>(in, out, group);
//   InitializeParameters(*layer, /*seed=*/1);  // Or let the data-parallel engine do it.
//
// Building one allocates nothing. The values come later, from the seed and each parameter's name,
// so they are the same under any layout and no rank need hold more than its own part.
#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "autograd/ops/forms.h"
#include "parallel/range.h"
#include "parallel/shard.h"
#include "parallel/sharding.h"

namespace tessera {

// A normal distribution, or with no deviation a constant.
struct Init {
  double mean = 0;
  double deviation = 0;
};

struct Parameter {
  std::string name;
  at::Tensor tensor;         // The module's own handle.
  Sharding sharding;         // Before any sharding by the data-parallel engine.
  std::optional<Init> init;  // Unset for a plain module's, which came with values.

  // The flat float32 values that `init` gives to these elements of this rank's part.
  at::Tensor InitialValues(uint64_t seed, Range elements, at::Device device) const;
};

// The parameters of any module and its children, in order. A tied one appears once, under its first
// name. One that no ShardedModule added counts as replicated.
std::vector<Parameter> ListParameters(const torch::nn::Module& module);

// For checkpoints: a module's buffers, and those with its parameters. A module that is under the
// data-parallel engine gets its state from that instead.
Shards BufferShards(const torch::nn::Module& module);
Shards StateOf(const torch::nn::Module& module);

// Gives values to the parameters that ShardedModules added, in the dtype and on the device of
// `options`.
void InitializeParameters(torch::nn::Module& module, uint64_t seed, at::TensorOptions options = {});

class ShardedModule : public torch::nn::Module {
 public:
  // The ops with fast forms that it runs itself, so that a job can check them before its first
  // step.
  virtual std::vector<ops::OpUse> Ops() const { return {}; }

 protected:
  at::Tensor AddParameter(const std::string& name, Sharding sharding, Init init);

  // Of one that it has added, and that has no values yet.
  void Reshard(const at::Tensor& parameter, Sharding sharding);

  // Throws a helpful error unless this module's own parameters have their local shapes.
  void CheckReady() const;

 private:
  friend std::vector<Parameter> ListParameters(const torch::nn::Module& module);

  std::vector<Parameter> added_;
};

}  // namespace tessera

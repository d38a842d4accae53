// A torch::nn::Module whose parameters each know their sharding and how they are initialized.
//
//   auto layer = std::make_shared<ColumnParallelLinear>(in, out, group);
//   InitializeParameters(*layer, /*seed=*/1);  // Or let the data-parallel engine do it.
//
// Constructing a module allocates no parameter memory. The values come later, from the seed and
// each parameter's name, so they are the same under any layout and no rank need hold more than its
// shard.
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

// A distribution with this mean and standard deviation, or a constant if `deviation` is 0.
struct Init {
  // kTruncatedNormal is a normal distribution that is cut off at twice its own deviation.
  enum class Distribution : uint8_t { kNormal, kTruncatedNormal, kUniform };

  double mean = 0;
  double deviation = 0;
  Distribution distribution = Distribution::kNormal;
};

struct Parameter {
  std::string name;
  at::Tensor tensor;           // The module's own handle.
  Sharding sharding;           // Before any sharding by the data-parallel engine.
  std::optional<Init> init;    // Unset for a plain module's parameter, which already has values.
  bool needs_float32 = false;  // See ShardedModule::needs_float32.

  // The flat float32 values that `init` gives to these elements of this rank's shard.
  at::Tensor InitialValues(uint64_t seed, Range elements, at::Device device) const;
};

// Lists the parameters of any module and its children, in order. A tied parameter appears once,
// under its first name. A parameter that no ShardedModule added counts as replicated.
std::vector<Parameter> ListParameters(const torch::nn::Module& module);

// For checkpoints: BufferShards returns a module's buffers, and StateOf its buffers and parameters.
// For a module under the data-parallel engine, get the state from the engine instead.
Shards BufferShards(const torch::nn::Module& module);
Shards StateOf(const torch::nn::Module& module);

// Allocates and initializes the parameters that ShardedModules added, in the dtype and on the
// device of `options`.
void InitializeParameters(torch::nn::Module& module, uint64_t seed, at::TensorOptions options = {});

class ShardedModule : public torch::nn::Module {
 public:
  // The ops with fast forms that this module runs, not counting its children, so that a job can
  // check them before its first step.
  virtual std::vector<ops::OpUse> Ops() const { return {}; }

  // If true, this module and its children compute in float32 where the model computes in a narrower
  // dtype. The module must cast its own inputs.
  virtual bool needs_float32() const { return false; }

  // Replaces how one of this module's own parameters, such as "weight", is initialized.
  void SetInit(const std::string& name, const Init& init);

  // Multiplies the deviation with which this module's own parameters are initialized.
  void ScaleInit(double factor) {
    for (Parameter& parameter : added_) parameter.init.value().deviation *= factor;
  }

 protected:
  // Registers a parameter, which stays empty until it is initialized.
  at::Tensor AddParameter(const std::string& name, Sharding sharding, Init init);

  // Changes the sharding of a parameter that this module added. Throws if it already has values.
  void Reshard(const at::Tensor& parameter, Sharding sharding);

  // Throws a helpful error unless this module's own parameters have their local shapes.
  void CheckReady() const;

 private:
  friend std::vector<Parameter> ListParameters(const torch::nn::Module& module);

  std::vector<Parameter> added_;
};

}  // namespace tessera

#include "models/sharded_module.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "autograd/random.h"

namespace tessera {
namespace {

// Values of mean 0 and deviation 1.
at::Tensor Standardized(Init::Distribution distribution, RandomKey key, const Box& box,
                        Range elements, at::Device device) {
  if (distribution == Init::Distribution::kUniform) {
    return RandomUniform(key, box, elements, device).sub_(0.5).mul_(std::sqrt(12.0));
  }
  at::Tensor values = RandomNormal(key, box, elements, device);
  if (distribution == Init::Distribution::kNormal) return values;
  // A value beyond the cut is drawn again. After these draws, 4 in a million are left to clamp.
  constexpr uint64_t kDraws = 4;
  constexpr double kCut = 2;
  constexpr double kDeviationAfterCut = 0.8796256610342398;
  for (key.step = 1; key.step < kDraws; ++key.step) {
    values = at::where(values.abs().le(kCut), values, RandomNormal(key, box, elements, device));
  }
  return values.clamp_(-kCut, kCut).mul_(1 / kDeviationAfterCut);
}

}  // namespace

at::Tensor Parameter::InitialValues(uint64_t seed, Range elements, at::Device device) const {
  TORCH_CHECK(init.has_value(), name, " has no rule for its initial values");
  if (init->deviation == 0) {
    return at::full({elements.size()}, init->mean, at::device(device).dtype(at::kFloat));
  }
  return Standardized(init->distribution, {seed, name}, sharding.LocalBox(), elements, device)
      .mul_(init->deviation)
      .add_(init->mean);
}

std::vector<Parameter> ListParameters(const torch::nn::Module& module) {
  std::map<const c10::TensorImpl*, const Parameter*> added;
  std::set<const c10::TensorImpl*> wide;
  const auto collect = [&](const torch::nn::Module& candidate) {
    if (const auto* sharded = dynamic_cast<const ShardedModule*>(&candidate)) {
      for (const Parameter& parameter : sharded->added_) {
        added[parameter.tensor.unsafeGetTensorImpl()] = &parameter;
      }
      if (!sharded->needs_float32()) return;
      for (const at::Tensor& tensor : sharded->parameters())
        wide.insert(tensor.unsafeGetTensorImpl());
    }
  };
  collect(module);
  for (const auto& child : module.modules(/*include_self=*/false)) collect(*child);

  std::vector<Parameter> parameters;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& item : module.named_parameters()) {
    const at::Tensor& tensor = item.value();
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const auto known = added.find(tensor.unsafeGetTensorImpl());
    parameters.push_back(known != added.end()
                             ? *known->second
                             : Parameter{"", tensor, Sharding(tensor.sizes().vec())});
    parameters.back().name = item.key();
    parameters.back().needs_float32 = wide.contains(tensor.unsafeGetTensorImpl());
  }
  return parameters;
}

Shards BufferShards(const torch::nn::Module& module) {
  Shards shards;
  for (const auto& buffer : module.named_buffers()) {
    shards.push_back(Shard::Whole(buffer.key(), buffer.value()));
  }
  return shards;
}

Shards StateOf(const torch::nn::Module& module) {
  Shards shards = BufferShards(module);
  for (const Parameter& parameter : ListParameters(module)) {
    const Box box = parameter.sharding.LocalBox();
    shards.push_back({parameter.name, {box, {0, box.Numel()}}, parameter.tensor});
  }
  return shards;
}

void InitializeParameters(torch::nn::Module& module, uint64_t seed, at::TensorOptions options) {
  for (const Parameter& parameter : ListParameters(module)) {
    if (!parameter.init) continue;
    const Box box = parameter.sharding.LocalBox();
    const at::Tensor values = parameter.InitialValues(seed, {0, box.Numel()}, options.device());
    const at::ScalarType dtype = options.dtype().toScalarType();
    parameter.tensor.set_data(
        values.view(box.Shape())
            .to(parameter.needs_float32 ? at::promoteTypes(dtype, at::kFloat) : dtype));
  }
}

at::Tensor ShardedModule::AddParameter(const std::string& name, Sharding sharding, Init init) {
  added_.push_back({name, register_parameter(name, at::empty({0})), std::move(sharding), init});
  return added_.back().tensor;
}

void ShardedModule::SetInit(const std::string& name, const Init& init) {
  const auto added = std::ranges::find(added_, name, &Parameter::name);
  TORCH_CHECK(added != added_.end(), "This module has added no parameter ", name);
  added->init = init;
}

void ShardedModule::Reshard(const at::Tensor& parameter, Sharding sharding) {
  const auto added = std::ranges::find_if(
      added_, [&](const Parameter& other) { return other.tensor.is_same(parameter); });
  TORCH_CHECK(added != added_.end() && parameter.numel() == 0,
              "A layer's style must be set before it gets its values");
  added->sharding = std::move(sharding);
}

void ShardedModule::CheckReady() const {
  for (const Parameter& parameter : added_) {
    TORCH_CHECK(
        parameter.tensor.sizes() == at::IntArrayRef(parameter.sharding.LocalShape()), "The ",
        parameter.name, " of a ", name(), " has shape ", parameter.tensor.sizes(),
        ". Call InitializeParameters first, or run the module through its data-parallel engine.");
  }
}

}  // namespace tessera

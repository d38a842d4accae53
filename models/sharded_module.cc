#include "models/sharded_module.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "autograd/random.h"

namespace tessera {

at::Tensor Parameter::InitialValues(uint64_t seed, Range elements, at::Device device) const {
  TORCH_CHECK(init.has_value(), name, " has no rule for its initial values");
  if (init->deviation == 0) {
    return at::full({elements.size()}, init->mean, at::device(device).dtype(at::kFloat));
  }
  return RandomNormal({seed, name}, sharding.LocalBox(), elements, device)
      .mul_(init->deviation)
      .add_(init->mean);
}

std::vector<Parameter> ListParameters(const torch::nn::Module& module) {
  std::map<const c10::TensorImpl*, const Parameter*> added;
  const auto collect = [&added](const torch::nn::Module& candidate) {
    if (const auto* sharded = dynamic_cast<const ShardedModule*>(&candidate)) {
      for (const Parameter& parameter : sharded->added_) {
        added[parameter.tensor.unsafeGetTensorImpl()] = &parameter;
      }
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
    parameter.tensor.set_data(values.view(box.Shape()).to(options.dtype()));
  }
}

at::Tensor ShardedModule::AddParameter(const std::string& name, Sharding sharding, Init init) {
  added_.push_back({name, register_parameter(name, at::empty({0})), std::move(sharding), init});
  return added_.back().tensor;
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

#include "trainer/data_parallel/units.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace tessera {
namespace {

using Identity = const c10::TensorImpl*;

struct BucketKey {
  std::set<size_t> units;
  at::ScalarType master_dtype;
  at::ScalarType compute_dtype;
  at::Device device;
  bool trainable;
  bool mirrored;

  bool operator==(const BucketKey&) const = default;
};

// The parameters that are used together with floating-point buffers, and must match their dtype.
std::set<Identity> BesideFloatBuffers(const torch::nn::Module& root) {
  std::set<Identity> found;
  const auto visit = [&found](const torch::nn::Module& module) {
    const auto is_float = [](const at::Tensor& buffer) { return buffer.is_floating_point(); };
    if (std::ranges::none_of(module.buffers(/*recurse=*/false), is_float)) return;
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      found.insert(parameter.unsafeGetTensorImpl());
    }
  };
  visit(root);
  for (const auto& child : root.modules(/*include_self=*/false)) visit(*child);
  return found;
}

void BroadcastAll(const Shards& tensors, const Group& group) {
  std::vector<Work> works;
  works.reserve(tensors.size());
  for (const Shard& tensor : tensors) works.push_back(group.StartBroadcast(tensor.values, 0));
  for (Work& work : works) work.Wait();
}

}  // namespace

Units::Units(const torch::nn::Module& module, const std::vector<std::vector<at::Tensor>>& units,
             DataParallelGroups groups_in, const DataParallelOptions& options)
    : groups(std::move(groups_in)),
      forward_prefetch(options.forward_prefetch),
      parts_of_unit(units.size()),
      buffers(BufferShards(module)) {
  for (const auto& dtype : {options.param_dtype, options.reduce_dtype}) {
    TORCH_CHECK(!dtype || at::isFloatingType(*dtype),
                "param_dtype and reduce_dtype must be floating-point types, not ", *dtype);
  }
  std::map<Identity, std::set<size_t>> users;
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const at::Tensor& parameter : units[unit]) {
      users[parameter.unsafeGetTensorImpl()].insert(unit);
    }
  }

  const std::set<Identity> uncast = BesideFloatBuffers(module);
  std::vector<std::pair<BucketKey, std::vector<Parameter>>> plans;
  for (const Parameter& parameter : ListParameters(module)) {
    const at::Tensor& tensor = parameter.tensor;
    auto user = users.extract(tensor.unsafeGetTensorImpl());
    TORCH_CHECK(!user.empty(), "The parameter ", parameter.name, " belongs to no unit");
    const at::ScalarType own = tensor.scalar_type();
    const bool casts = tensor.is_floating_point() && !uncast.contains(user.key());
    const at::ScalarType compute = casts ? options.param_dtype.value_or(own) : own;
    const BucketKey key{user.mapped(),
                        at::promoteTypes(own, compute),
                        compute,
                        options.device.value_or(tensor.device()),
                        tensor.requires_grad(),
                        groups.model.size() > 1 && parameter.sharding.NumParts() == 1};
    auto plan = std::ranges::find(plans, key, [](const auto& known) { return known.first; });
    if (plan == plans.end()) plan = plans.insert(plan, {key, {}});
    plan->second.push_back(parameter);
  }
  TORCH_CHECK(users.empty(), "A unit lists a tensor that is no parameter of the module");

  const at::NoGradGuard no_grad;
  for (const auto& [key, parameters] : plans) {
    for (const size_t unit : key.units) parts_of_unit[unit].push_back(parts.size());
    const auto bucket = std::make_shared<Bucket>(parameters, key.device, key.master_dtype,
                                                 key.compute_dtype, groups, options.seed);
    parts.push_back(
        {bucket, std::make_shared<Reducer>(bucket, groups, options.reduce_dtype, key.mirrored)});
  }
  for (const auto& [name, region, buffer] : buffers) {
    if (options.device && buffer.device() != options.device) {
      buffer.set_data(buffer.to(*options.device));
    }
  }
  SyncBuffers();
}

void Units::SyncBuffers() const {
  BroadcastAll(buffers, groups.replicate);
  BroadcastAll(buffers, groups.shard);
}

}  // namespace tessera

#include "trainer/data_parallel/units.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "autograd/fp8.h"

namespace tessera {
namespace {

using Identity = const c10::TensorImpl*;

struct BucketKey {
  std::set<size_t> units;
  const DataParallelGroups* groups;
  at::ScalarType master_dtype;
  at::ScalarType compute_dtype;
  at::Device device;
  bool trainable;
  bool mirrored;
  bool unsharded;
  bool in_fp8;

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

DataParallelGroups WithoutShards(DataParallelGroups groups) {
  TORCH_CHECK(groups.data.size() == groups.shard.size() * groups.replicate.size(),
              "Parameters that are not sharded need DataParallelGroups::data");
  groups.shard = {};
  groups.scatter.reset();
  groups.replicate = groups.data;
  return groups;
}

const DataParallelGroups& GroupsOf(const Parameter& parameter, const DataParallelOptions& options,
                                   const DataParallelGroups& usual) {
  const auto own = options.groups_of.find(parameter.name);
  return own == options.groups_of.end() ? usual : *own->second;
}

Shards OwnBuffers(const torch::nn::Module& module, const DataParallelOptions& options) {
  Shards buffers = BufferShards(module);
  std::erase_if(buffers,
                [&](const Shard& buffer) { return options.elsewhere.contains(buffer.name); });
  return buffers;
}

void BroadcastAll(const Shards& tensors, const Group& group) {
  std::vector<Work> works;
  works.reserve(tensors.size());
  for (const Shard& tensor : tensors) works.push_back(group.StartBroadcast(tensor.values, 0));
  for (Work& work : works) work.Wait();
}

void CheckOptions(const DataParallelOptions& options) {
  for (const auto& dtype : {options.param_dtype, options.reduce_dtype}) {
    TORCH_CHECK(!dtype || at::isFloatingType(*dtype),
                "param_dtype and reduce_dtype must be floating-point types, not ", *dtype);
  }
  TORCH_CHECK(options.forward_prefetch >= 0 && options.backward_prefetch >= 0,
              "A prefetch must be of 0 units or more");
}

std::map<Identity, std::set<size_t>> UnitsOfEach(
    const std::vector<std::vector<at::Tensor>>& units) {
  std::map<Identity, std::set<size_t>> users;
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const at::Tensor& parameter : units[unit]) {
      users[parameter.unsafeGetTensorImpl()].insert(unit);
    }
  }
  return users;
}

at::ScalarType ComputeDtypeOf(const Parameter& parameter, const DataParallelOptions& options) {
  const at::ScalarType own = parameter.tensor.scalar_type();
  if (!parameter.tensor.is_floating_point()) return own;
  const at::ScalarType wanted = options.param_dtype.value_or(own);
  return parameter.needs_float32 ? at::promoteTypes(wanted, at::kFloat) : wanted;
}

}  // namespace

Units::Units(const torch::nn::Module& module, const std::vector<std::vector<at::Tensor>>& units,
             DataParallelGroups groups_in, DataParallelOptions options_in)
    : groups(std::move(groups_in)),
      options(std::move(options_in)),
      parts_of_unit(units.size()),
      buffers(OwnBuffers(module, options)) {
  CheckOptions(options);
  std::map<Identity, std::set<size_t>> users = UnitsOfEach(units);
  const std::set<Identity> uncast = BesideFloatBuffers(module);
  std::vector<std::pair<BucketKey, std::vector<Parameter>>> plans;
  for (const Parameter& parameter : ListParameters(module)) {
    if (options.elsewhere.contains(parameter.name)) continue;
    const at::Tensor& tensor = parameter.tensor;
    auto user = users.extract(tensor.unsafeGetTensorImpl());
    TORCH_CHECK(!user.empty(), "The parameter ", parameter.name, " belongs to no unit");
    const at::ScalarType own = tensor.scalar_type();
    const at::ScalarType compute =
        uncast.contains(user.key()) ? own : ComputeDtypeOf(parameter, options);
    const bool unsharded = options.is_unsharded && options.is_unsharded(parameter.name);
    const DataParallelGroups& home = GroupsOf(parameter, options, groups);
    const bool travels = !unsharded && home.shard.size() > 1;
    const BucketKey key{
        user.mapped(),
        &home,
        options.without_master.contains(parameter.name) ? compute : at::promoteTypes(own, compute),
        compute,
        options.device.value_or(tensor.device()),
        tensor.requires_grad(),
        home.model.size() > 1 && parameter.sharding.NumParts() == 1,
        unsharded,
        travels && options.is_gathered_in_fp8 && options.is_gathered_in_fp8(parameter.name)};
    auto plan = std::ranges::find(plans, key, [](const auto& known) { return known.first; });
    if (plan == plans.end()) plan = plans.insert(plan, {key, {}});
    plan->second.push_back(parameter);
  }
  TORCH_CHECK(users.empty(), "A unit lists a tensor that is no parameter of the module");

  const at::NoGradGuard no_grad;
  for (const auto& [key, parameters] : plans) {
    for (const size_t unit : key.units) parts_of_unit[unit].push_back(parts.size());
    const DataParallelGroups own = key.unsharded ? WithoutShards(*key.groups) : *key.groups;
    const auto bucket = std::make_shared<Bucket>(parameters, key.device, key.master_dtype,
                                                 key.compute_dtype, own, options);
    parts.push_back(
        {bucket, std::make_shared<Reducer>(bucket, own, options, key.mirrored), key.in_fp8});
  }
  for (const auto& [name, region, buffer] : buffers) {
    if (options.device && buffer.device() != options.device) {
      buffer.set_data(buffer.to(*options.device));
    }
  }
  if (options.sync_module_states) SyncBuffers();
}

void Units::ReduceOverModel(const at::Tensor& tensor, ReduceOp op) const {
  groups.shard.AllReduce(tensor, op);
  groups.model.AllReduce(tensor, op);
  if (!ReplicasAreAlike()) groups.replicate.AllReduce(tensor, op);
}

void Units::ResetGatheredWeights() const {
  for (const Part& part : parts) {
    part.bucket->Unbind();
    part.bucket->Release();
  }
  RefreshFp8Scales();
}

void Units::RefreshFp8Scales() const {
  std::vector<at::Tensor> weights;
  for (const Part& part : parts) {
    if (!part.in_fp8) continue;
    // Rounding is monotonic, so it is enough to round the maximum rather than every weight.
    std::vector<at::Tensor> shards;
    for (const Bucket::Slot& slot : part.bucket->slots()) shards.push_back(slot.resting);
    weights.push_back(fp8::AbsMax(shards).to(part.bucket->compute_dtype()).to(at::kFloat));
  }
  if (weights.empty()) return;
  const at::Tensor largest = at::cat(weights).to(device(), at::kFloat, /*non_blocking=*/true);
  ReduceOverModel(largest.view(at::kInt), ReduceOp::kMax);
  const at::Tensor scales = fp8::Scales(largest, fp8::kValues);
  for (int64_t next = 0; const Part& part : parts) {
    if (!part.in_fp8) continue;
    const int64_t count = std::ssize(part.bucket->slots());
    part.bucket->GatherInFp8(scales.narrow(0, std::exchange(next, next + count), count));
  }
}

void Units::StartGather(const std::vector<size_t>& some) {
  for (const size_t part : some) {
    if (!parts[part].bucket->needs_gather()) continue;
    for (; releases.size() > 1; releases.pop_front()) releases.front().synchronize();
    parts[part].bucket->StartGather();
  }
}

void Units::Release(const std::vector<size_t>& some) {
  bool frees = false;
  for (const size_t part : some) {
    if (interleaves && KeepsGathered(part)) continue;
    frees |= parts[part].bucket->is_resident();
    parts[part].bucket->Release();
  }
  if (!frees || !options.limit_all_gathers || device().is_cpu() || device().is_meta()) return;
  releases.emplace_back(device().type())
      .record(c10::impl::VirtualGuardImpl(device().type()).getStream(device()));
}

void Units::FinishReduceScatters(bool syncs) {
  const auto hand_on = [&](size_t part) {
    if (!syncs) return parts[part].reducer->Land();
    parts[part].reducer->StartSync();
    syncing.push_back(part);
  };
  for (const size_t part : std::exchange(landing, {})) hand_on(part);
  for (const size_t part : std::exchange(scattering, {})) {
    parts[part].reducer->EndScatter();
    parts[part].reducer->is_landing() ? landing.push_back(part) : hand_on(part);
  }
}

void Units::StartReduceScatters(const std::vector<size_t>& some, bool syncs) {
  FinishReduceScatters(syncs);
  for (const size_t part : some) parts[part].reducer->StartScatter();
  scattering = some;
  const auto is_whole = [this](size_t part) { return parts[part].bucket->shard().size() == 1; };
  if (!some.empty() && std::ranges::all_of(some, is_whole)) FinishReduceScatters(syncs);
}

void Units::FinishAllReduceScatters(bool syncs) {
  while (!scattering.empty() || !landing.empty()) FinishReduceScatters(syncs);
}

void Units::Deliver(const std::vector<size_t>& some, const PassOptions& pass) const {
  std::vector<int32_t> wanted;
  for (const size_t part : some) {
    const std::vector<int32_t>& used = parts[part].reducer->used();
    wanted.insert(wanted.end(), used.begin(), used.end());
  }
  if (!pass.skip_unused) {
    std::ranges::fill(wanted, 1);
  } else if (!wanted.empty()) {
    const at::Tensor flags = at::from_blob(wanted.data(), {std::ssize(wanted)}, at::kInt);
    groups.shard.AllReduce(flags, ReduceOp::kMax);
    groups.replicate.AllReduce(flags, ReduceOp::kMax);
  }
  const double scale = pass.average ? 1.0 / (groups.shard.size() * groups.replicate.size()) : 1.0;
  std::span<const int32_t> rest = wanted;
  for (const size_t part : some) {
    Reducer& reducer = *parts[part].reducer;
    const size_t slots = reducer.used().size();
    reducer.Deliver(scale, rest.first(slots));
    rest = rest.subspan(slots);
  }
  SyncBuffers();
}

void Units::SyncBuffers() const {
  BroadcastAll(buffers, groups.replicate);
  BroadcastAll(buffers, groups.shard);
}

}  // namespace tessera

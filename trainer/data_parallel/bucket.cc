#include "trainer/data_parallel/bucket.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>

#include "autograd/fp8.h"
#include "autograd/ops/launch.h"

namespace tessera {
namespace {

// In elements. Every slot and shard starts on a cache line, even in 16 bits.
constexpr int64_t kAlignment = 32;

void SetMemory(const at::Tensor& flat, bool allocated) {
  c10::StorageImpl& storage = *flat.storage().unsafeGetStorageImpl();
  const size_t bytes = allocated ? flat.nbytes() : 0;
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
  ops::TagMemory(flat, MemoryUse::kBuffers);
}

}  // namespace

Bucket::Bucket(const std::vector<Parameter>& parameters, at::Device device,
               at::ScalarType master_dtype, at::ScalarType compute_dtype,
               const DataParallelGroups& groups, const DataParallelOptions& options)
    : shard_(groups.shard), offloads_(options.cpu_offload) {
  for (const Parameter& parameter : parameters) {
    slots_.push_back({parameter, parameter.sharding.LocalBox().Shape()});
  }
  int64_t end = 0;
  for (const bool matrices : {true, false}) {
    for (Slot& slot : slots_) {
      if (matrices != (slot.shape.size() > 1)) continue;
      slot.place = {end, end + c10::multiply_integers(slot.shape)};
      end += RoundUp(slot.place.size(), kAlignment);
    }
  }
  end = RoundUp(end, kAlignment * shard_.size());
  own_ = shard_.LocalRange(end);

  {
    const ops::OnHost simulated(offloads_);
    const at::TensorOptions home = offloads_ ? ops::OffloadOptionsFor(device) : at::device(device);
    master_ = at::zeros({own_.size()}, home.dtype(master_dtype));
  }
  const bool needs_copy = shard_.size() > 1 || compute_dtype != master_dtype || options.cpu_offload;
  gathered_ = needs_copy ? at::empty({end}, at::device(device).dtype(compute_dtype)) : master_;
  if (options.keeps_rounded_weights && compute_dtype != master_dtype && !options.cpu_offload) {
    rounded_ = shard_.size() == 1 ? gathered_ : at::empty({own_.size()}, gathered_.options());
    ops::TagMemory(rounded_, MemoryUse::kBuffers);
  }
  for (Slot& slot : slots_) {
    slot.resting = InShard(master_, slot);
    slot.bound = InWhole(gathered_, slot);
    Fill(slot, groups, options);
    slot.parameter.tensor.mutable_grad().reset();
    slot.parameter.tensor.set_data(slot.resting);
  }
  if (needs_copy && !ComputesWithRounded()) SetMemory(gathered_, false);
}

void Bucket::Fill(const Slot& slot, const DataParallelGroups& groups,
                  const DataParallelOptions& options) {
  const Parameter& parameter = slot.parameter;
  const Range elements = ClipTo(own_, slot.place);
  const at::Tensor target = slot.resting.view(-1);
  if (parameter.init && parameter.tensor.sizes() != at::IntArrayRef(slot.shape)) {
    if (options.seed) {
      target.copy_(parameter.InitialValues(*options.seed, elements, master_.device()));
    }
    return;
  }
  const at::Tensor values = parameter.tensor.detach().contiguous().view(-1);
  if (options.sync_module_states) {
    if (!parameter.init) groups.model.Broadcast(values, 0);
    groups.replicate.Broadcast(values, 0);
    groups.shard.Broadcast(values, 0);
  }
  target.copy_(values.narrow(0, elements.begin, elements.size()));
}

bool Bucket::IsTrainable() const {
  return std::ranges::any_of(
      slots_, [](const Slot& slot) { return slot.parameter.tensor.requires_grad(); });
}

at::Tensor Bucket::InWhole(const at::Tensor& flat, const Slot& slot) {
  return flat.narrow(0, slot.place.begin, slot.place.size()).view(slot.shape);
}

at::Tensor Bucket::InShard(const at::Tensor& shard, const Slot& slot) const {
  if (shard_.size() == 1) return InWhole(shard, slot);
  const Range range = ClipTo(slot.place, own_);
  return shard.narrow(0, range.begin, range.size());
}

Shard Bucket::ShardOf(const Slot& slot) const {
  return {slot.parameter.name,
          {slot.parameter.sharding.LocalBox(), ClipTo(own_, slot.place)},
          slot.parameter.tensor};
}

// Each parameter has its own version counter, separate from that of the master shard that it views.
int64_t Bucket::MasterVersion() const {
  int64_t version = master_._version();
  for (const Slot& slot : slots_) version += slot.parameter.tensor._version();
  return version;
}

void Bucket::RefreshRounded() {
  if (!rounded_.defined() || rounded_version_ == MasterVersion()) return;
  rounded_.copy_(master_);
  MarkRoundedCurrent();
}

void Bucket::StartGather() {
  if (!needs_gather()) return;
  resident_ = true;
  if (fp8_scales_.defined()) return StartQuantizedGather();
  SetMemory(gathered_, true);
  RefreshRounded();
  const at::Tensor own = shard_.LocalSlice(gathered_, 0);
  const auto gather = [this] { gather_ = shard_.StartAllGatherInPlace(gathered_); };
  if (offloads_) {
    upload_ = SideCopy::Into(own, master_, gather);
    return;
  }
  own.copy_(rounded_.defined() ? rounded_ : master_);
  gather();
}

void Bucket::StartQuantizedGather() {
  quantized_ = at::zeros({size()}, gathered_.options().dtype(at::kByte));
  ops::TagMemory(quantized_, MemoryUse::kBuffers);
  RefreshRounded();
  const at::Tensor own =
      rounded_.defined() ? rounded_ : master_.to(device(), compute_dtype(), /*non_blocking=*/true);
  for (int64_t i = 0; const Slot& slot : slots_) {
    InShard(shard_.LocalSlice(quantized_, 0), slot)
        .copy_(fp8::Quantize(InShard(own, slot), fp8_scales_[i++], fp8::kValues));
  }
  gather_ = shard_.StartAllGatherInPlace(quantized_);
}

void Bucket::DequantizeGathered() {
  const at::Tensor quantized = std::exchange(quantized_, {});
  gather_ = {};
  SetMemory(gathered_, true);
  for (int64_t i = 0; const Slot& slot : slots_) {
    slot.bound.copy_(
        fp8::Dequantize(InWhole(quantized, slot), fp8_scales_[i++], fp8::kValues, compute_dtype()));
  }
}

void Bucket::Bind() {
  bound_ = true;
  if (ComputesWithMaster()) return;
  if (ComputesWithRounded()) RefreshRounded();
  StartGather();
  upload_.reset();
  gather_.Wait();
  if (quantized_.defined()) DequantizeGathered();
  for (const Slot& slot : slots_) slot.parameter.tensor.set_data(slot.bound);
}

void Bucket::Unbind() {
  if (!std::exchange(bound_, false) || ComputesWithMaster()) return;
  for (const Slot& slot : slots_) slot.parameter.tensor.set_data(slot.resting);
}

void Bucket::Release() {
  if (!resident_) return;
  upload_.reset();
  std::exchange(gather_, {}).Wait();
  quantized_.reset();
  SetMemory(gathered_, false);
  resident_ = false;
}

bool Bucket::Backs(const at::Tensor& tensor) const {
  return tensor.has_storage() && tensor.is_alias_of(gathered_);
}

}  // namespace tessera

#include "autograd/offload.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "autograd/ops/side_copy.h"
#include "autograd/saved_tensors.h"

namespace tessera {
namespace {

// Returns what to copy for `x`: usually the flat memory from its first element to its last, because
// kernels may rely on the strides that they saved, and an expanded tensor is much larger than its
// memory. But a slice of a fused matmul's result is largely gaps, so it is returned as it is and
// copied compactly, provided its rows then stay aligned.
at::Tensor SpanOf(const at::Tensor& x) {
  int64_t length = 1;
  for (int64_t dim = 0; dim < x.dim(); ++dim) length += (x.size(dim) - 1) * x.stride(dim);
  const bool drops_gaps = x.dim() > 1 && 2 * length >= 3 * x.numel() && x.size(-1) % 8 == 0;
  return drops_gaps ? x.detach() : x.detach().as_strided({length}, {1});
}

// A host copy of a saved tensor. Its weak reference to the source storage keeps no data alive, but
// stops another storage from reusing the StorageImpl's address.
struct HostCopy {
  explicit HostCopy(const at::Tensor& span)
      : storage(span.storage().getWeakStorageImpl()),
        offset(span.storage_offset()),
        version(span._version()),
        strides(span.strides().vec()),
        device(span.device()),
        leaving(SideCopy::ToHost(span)) {}

  bool IsOf(const at::Tensor& span) const {
    const at::Tensor& values = leaving.target();
    return storage._unsafe_get_target() == span.storage().unsafeGetStorageImpl() &&
           offset == span.storage_offset() && version == span._version() &&
           values.dtype() == span.dtype() && values.sizes() == span.sizes() &&
           span.strides().equals(strides);
  }

  const SideCopy& Fetch() {
    if (!returning) returning = SideCopy::ToDevice(leaving.Wait(), device);
    return *returning;
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t offset;
  int64_t version;
  std::vector<int64_t> strides;
  at::Device device;
  SideCopy leaving;
  std::optional<SideCopy> returning;
};

}  // namespace

// The saved tensors own their copies, so that each is freed with its autograd node.
struct OffloadChain::Call {
  void ForEachCopy(const std::function<void(HostCopy&)>& visit) const {
    // Backward needs them in this order.
    for (const std::weak_ptr<HostCopy>& weak : std::views::reverse(copies)) {
      if (const std::shared_ptr<HostCopy> copy = weak.lock()) visit(*copy);
    }
  }

  void FreeSources() const {
    ForEachCopy([](HostCopy& copy) { copy.leaving.Wait(); });
  }

  void BeginBackward() {
    if (std::exchange(is_in_backward, true)) return;
    ForEachCopy(&HostCopy::Fetch);
    if (const std::shared_ptr<Call> call = before.lock()) call->ForEachCopy(&HostCopy::Fetch);
  }

  std::weak_ptr<Call> before;
  std::vector<std::weak_ptr<HostCopy>> copies;
  bool is_in_backward = false;
};

void OffloadChain::FreeAll() const {
  if (last_) last_->FreeSources();
}

Tensors OffloadChain::Run(const std::function<Tensors(const Tensors&)>& function,
                          const Tensors& inputs, const Tensors& parameters) {
  const auto call = std::make_shared<Call>(last_);
  const SavedTensorScope scope([&](const at::Tensor& x) -> SavedTensorScope::Unpack {
    if (!x.has_storage() || x.numel() <= 1 || x.is_conj() || x.is_neg() ||
        std::ranges::any_of(
            parameters, [&](const at::Tensor& parameter) { return parameter.is_alias_of(x); })) {
      return [kept = x.detach()] { return kept; };
    }
    const at::Tensor span = SpanOf(x);
    std::shared_ptr<HostCopy> copy;  // Several operations may save one tensor.
    for (const std::weak_ptr<HostCopy>& weak : call->copies) {
      if (const auto known = weak.lock(); known && known->IsOf(span)) copy = known;
    }
    if (!copy) call->copies.push_back(copy = std::make_shared<HostCopy>(span));
    return [call, copy, sizes = x.sizes().vec(),
            strides = (span.dim() > 1 ? copy->leaving.target() : x).strides().vec()] {
      call->BeginBackward();
      return copy->Fetch().Wait().as_strided(sizes, strides);
    };
  });
  Tensors outputs = function(inputs);
  if (const std::shared_ptr<Call> before = std::exchange(last_, call)) before->FreeSources();
  return outputs;
}

}  // namespace tessera

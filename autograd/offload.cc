#include "autograd/offload.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "autograd/saved_tensors.h"
#include "parallel/transfer.h"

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
        values(at::empty(span.sizes(), HostOptionsFor(span.device()).dtype(span.dtype()))
                   .copy_(span, /*non_blocking=*/true)) {}

  bool IsOf(const at::Tensor& span) const {
    return storage._unsafe_get_target() == span.storage().unsafeGetStorageImpl() &&
           offset == span.storage_offset() && version == span._version() &&
           values.dtype() == span.dtype() && values.sizes() == span.sizes() &&
           span.strides().equals(strides);
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t offset;
  int64_t version;
  std::vector<int64_t> strides;
  at::Tensor values;
};

}  // namespace

Tensors Offload(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                const Tensors& parameters) {
  std::vector<HostCopy> copies;  // Several operations may save one tensor.
  const SavedTensorScope scope([&](const at::Tensor& x) -> SavedTensorScope::Unpack {
    if (!x.has_storage() || x.numel() <= 1 || x.is_conj() || x.is_neg() ||
        std::ranges::any_of(
            parameters, [&](const at::Tensor& parameter) { return parameter.is_alias_of(x); })) {
      return [kept = x.detach()] { return kept; };
    }
    const at::Tensor span = SpanOf(x);
    const auto known =
        std::ranges::find_if(copies, [&](const HostCopy& copy) { return copy.IsOf(span); });
    const at::Tensor values = (known != copies.end() ? *known : copies.emplace_back(span)).values;
    return [values, device = x.device(), sizes = x.sizes().vec(),
            strides = (span.dim() > 1 ? values : x).strides().vec()] {
      return values.to(device, values.scalar_type(), /*non_blocking=*/true)
          .as_strided(sizes, strides);
    };
  });
  return function(inputs);
}

}  // namespace tessera

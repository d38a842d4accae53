#include "autograd/ops/visibility.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "autograd/ops/gpu.h"
#include "parallel/range.h"
#include "parallel/transfer.h"

namespace tessera::ops {
namespace {

// FlashAttention's backward allocates memory for this many extra tokens per document, so padding is
// grouped into documents of this length rather than of one token.
constexpr int64_t kFlashBlock = 128;

// Returns the documents' offsets. Returns nullopt unless every row starts at position 0 and every
// later position is 0 or one more than the last, or if a mask takes less memory than so many tiny
// documents would.
std::optional<std::vector<int32_t>> OffsetsOf(const Documents& documents) {
  const at::Tensor dense = documents.positions.to(at::kLong).contiguous();
  const at::Tensor padding = documents.is_padding.defined() ? documents.is_padding.contiguous()
                                                            : at::zeros_like(dense, at::kBool);
  const int64_t* const positions = dense.data_ptr<int64_t>();
  const bool* const is_padding = padding.data_ptr<bool>();
  std::vector<int32_t> offsets;
  for (int64_t i = 0; i < dense.numel(); ++i) {
    if (i % dense.size(1) > 0) {
      if (positions[i] == positions[i - 1] + 1) continue;
      if (positions[i] != 0) return std::nullopt;
      const bool is_alone = i + 1 == dense.numel() || positions[i + 1] == 0;
      if (is_alone && is_padding[i] && is_padding[i - 1] && i - offsets.back() < kFlashBlock)
        continue;
    } else if (positions[i] != 0) {
      return std::nullopt;
    }
    offsets.push_back(static_cast<int32_t>(i));
  }
  if (std::ssize(offsets) > std::max<int64_t>(1024, dense.numel() / 8)) return std::nullopt;
  offsets.push_back(static_cast<int32_t>(dense.numel()));
  return offsets;
}

// The number of visible query-key pairs in a document.
double PairsIn(int64_t length, int64_t window) {
  const auto reach = static_cast<double>(std::min(length, window));
  return reach * (static_cast<double>(length) - (reach - 1) / 2);
}

}  // namespace

at::Tensor AttentionMask(const at::Tensor& reach, const at::Tensor& like, Kernels kernels) {
  const Operand queries{like.device(), like.scalar_type(), 1};
  if (Choose(Op::kLocalAttention, kernels, queries) == Form::kCpuKernel) return reach;
  // Memory-efficient attention needs aligned rows.
  const int64_t length = reach.size(1);
  const at::Tensor query = at::arange(length, reach.options());
  const at::Tensor key = at::arange(RoundUp(length, IsOnGpu(like) ? 16 : 1), reach.options());
  const at::Tensor hidden =
      key.lt((query - reach).unsqueeze(2)).logical_or_(key.gt(query.unsqueeze(1))).unsqueeze(1);
  return at::zeros(hidden.sizes(), like.options())
      .masked_fill_(hidden, -std::numeric_limits<double>::infinity())
      .narrow(3, 0, length);
}

Visibility Visibility::Of(const Documents& documents, int64_t length, int64_t window,
                          const at::Tensor& like, int64_t head_dim, Kernels kernels) {
  const at::Tensor& positions = documents.positions;
  Visibility visibility;
  if (positions.defined() ? positions.numel() == 0 : window >= length) return visibility;
  const Operand queries{like.device(), like.scalar_type(), head_dim};
  if (Choose(Op::kLocalAttention, kernels, queries) == Form::kFlash) {
    visibility.window = window < length ? window : 0;
    if (!positions.defined()) {
      visibility.mean_keys = PairsIn(length, window) / static_cast<double>(length);
      return visibility;
    }
    if (const std::optional<std::vector<int32_t>> offsets = OffsetsOf(documents)) {
      for (size_t i = 1; i < offsets->size(); ++i) {
        const int64_t size = (*offsets)[i] - (*offsets)[i - 1];
        visibility.longest = std::max(visibility.longest, size);
        visibility.mean_keys += PairsIn(size, window) / static_cast<double>(positions.numel());
      }
      visibility.offsets = CopyToDevice(at::tensor(*offsets, at::kInt), like.device());
      return visibility;
    }
  }
  const at::Tensor places = positions.defined()
                                ? CopyToDevice(positions, like.device())
                                : at::arange(length, like.options().dtype(at::kLong)).unsqueeze(0);
  return AttentionMask(places.clamp_max(window - 1), like, kernels);
}

}  // namespace tessera::ops

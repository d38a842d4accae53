#include "autograd/ops/rope.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/rope.h"

namespace tessera::ops {
namespace {

// [batch, sequence, heads, head_dim] as [tokens, heads * head_dim].
at::Tensor TokenRows(const at::Tensor& x) { return AsRows(x.detach().flatten(2)); }

int64_t TableRows(const at::Tensor& cos) { return AsMatrix(cos).size(0); }

Tensors FloatTables(const at::Tensor& cos, const at::Tensor& sin) {
  return {Dense(cos).to(at::kFloat), Dense(sin).to(at::kFloat)};
}

// Gives the CPU kernels the heads of one token after another.
template <typename T>
class TokenHeads {
 public:
  TokenHeads(const at::Tensor& rows, int64_t head_dim, const at::Tensor& cos, const at::Tensor& sin)
      : first_{FirstOf<T>(rows),        At<float>(cos), At<float>(sin),
               rows.size(1) / head_dim, head_dim,       cos.size(-1)},
        stride_(rows.stride(0)),
        table_rows_(TableRows(cos)) {}

  kernels::RotatedHeads<T> operator[](int64_t token) const {
    kernels::RotatedHeads<T> heads = first_;
    heads.x += token * stride_;
    heads.cos += token % table_rows_ * heads.half;
    heads.sin += token % table_rows_ * heads.half;
    return heads;
  }

 private:
  kernels::RotatedHeads<T> first_;
  int64_t stride_;
  int64_t table_rows_;
};

// A `direction` of -1 undoes the rotation, which is also its backward.
at::Tensor RotateOnCpu(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                       float direction) {
  const at::Tensor input = TokenRows(x);
  const int64_t width = input.size(1);
  at::Tensor y = at::empty(x.sizes(), x.options());
  Launch({input, y}, {}, [&] {
    WithElement(x, [&]<typename T>() {
      const TokenHeads<T> heads(input, x.size(3), cos, sin);
      T* const target = At<T>(y);
      ForRows(input.size(0), width, [&](Range tokens) {
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
          kernels::Rope(heads[token], direction, target + token * width);
        }
      });
    });
  });
  return y;
}

// The arguments and results of a GPU kernel on one to three tensors, of which the third (the
// values) is only copied. In backward, where `direction` is -1, the results lie side by side in one
// tensor.
struct GpuRotation {
  GpuRotation(const Tensors& parts, const at::Tensor& cos, const at::Tensor& sin, float direction,
              at::Tensor (*rows_of)(const at::Tensor&))
      : kernel{{},
               {},
               DataOf<float>(cos),
               DataOf<float>(sin),
               TableRows(cos),
               parts[0].size(3),
               cos.size(-1),
               direction} {
    const at::Tensor& first = parts[0];
    std::vector<int64_t> heads;
    for (const at::Tensor& x : parts) heads.push_back(x.size(2));
    if (direction < 0) {
      results = at::empty(Resized(first.sizes(), 2, c10::sum_integers(heads)), first.options())
                    .split_with_sizes(heads, 2);
    } else {
      for (const at::Tensor& x : parts) results.push_back(at::empty(x.sizes(), x.options()));
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      inputs[i] = rows_of(parts[i]);
      kernel.x[i] = MatrixOf(inputs[i]);
      kernel.y[i] = MatrixOf(results[i].view(inputs[i].sizes()));
      writes.bytes += BytesOf(results[i]);
    }
  }

  gpu::Rope kernel;
  Tensors inputs = Tensors(3);
  Tensors results;
  Cost writes;
};

Tensors Rotated(const Tensors& parts, const at::Tensor& cos, const at::Tensor& sin) {
  const auto rotate = [](const Tensors& x, const Tensors& by, float direction) {
    if (!IsOnGpu(x[0])) return Tensors{RotateOnCpu(x[0], by[0], by[1], direction)};
    const GpuRotation on(x, by[0], by[1], direction, TokenRows);
    Launch(on.kernel, {on.inputs[0], on.inputs[1], on.inputs[2], by[0], by[1]}, on.writes);
    return on.results;
  };
  CheckDevices({parts[0], cos, sin});
  const Tensors tables = FloatTables(cos, sin);
  return Differentiable("Rope", parts, rotate(parts, tables, 1), tables,
                        [rotate](const Backward& in) { return rotate(in.grads, in.saved, -1); });
}

void CheckTables(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  TORCH_CHECK(x.dim() == 4 && (cos.dim() == 2 || (cos.dim() == 3 && cos.size(0) == x.size(0))) &&
                  cos.sizes() == sin.sizes() && cos.size(-2) == x.size(1) &&
                  2 * cos.size(-1) <= x.size(3) && (cos.size(-1) == 0 || x.size(3) % 2 == 0),
              "RoPE cannot rotate shape ", x.sizes(), " by tables of shapes ", cos.sizes(), " and ",
              sin.sizes());
}

// Whether one kernel can take the queries, keys and values together.
bool AreAlike(const Tensors& qkv) {
  return std::ranges::all_of(qkv, [&](const at::Tensor& x) {
    return x.dim() == 4 && x.dtype() == qkv[0].dtype() && x.numel() > 0 && x.size(3) % 2 == 0 &&
           x.sizes().equals(Resized(qkv[0].sizes(), 2, x.size(2)));
  });
}

// Turns each head's `sums` [tokens, query heads + key heads] into the sum over all heads of its own
// norm, on all ranks.
at::Tensor OverAllHeads(const at::Tensor& sums, int64_t query_heads, const QkNorm& norm) {
  const Tensors heads = sums.tensor_split(at::IntArrayRef{query_heads}, 1);
  const at::Tensor totals = norm.sum_over_ranks(at::stack({heads[0].sum(1), heads[1].sum(1)}, 1));
  return at::cat(
      {totals.narrow(1, 0, 1).expand_as(heads[0]), totals.narrow(1, 1, 1).expand_as(heads[1])}, 1);
}

Tensors NormalizeByAten(const Tensors& qkv, const QkNorm& norm) {
  const at::Tensor both = Widened(at::cat({qkv[0], qkv[1]}, 2));
  const at::Tensor sums = both.square().sum(3).flatten(0, 1);
  const at::Tensor means = norm.spans_heads()
                               ? OverAllHeads(sums * norm.shares, qkv[0].size(2), norm)
                               : sums / both.size(3);
  Tensors parts = (both * (means + norm.epsilon).rsqrt().view(Resized(both.sizes(), 3, 1)))
                      .tensor_split(at::IntArrayRef{qkv[0].size(2)}, 2);
  for (size_t i = 0; i < 2; ++i) {
    parts[i] = (parts[i] * norm.weights.at(i).view({-1, both.size(3)})).to(qkv[i].dtype());
  }
  return {parts[0], parts[1], qkv[2]};
}

at::Tensor AlignedCopyOf(const at::Tensor& rows) {
  return IsAligned(rows) ? rows : rows.clone(at::MemoryFormat::Contiguous);
}
at::Tensor AlignedTokenRows(const at::Tensor& x) { return AlignedCopyOf(TokenRows(x)); }

// The fused norm and rotation. Its tensors are those that backward needs.
struct FusedNorm {
  // On a CPU, each fixed block of tokens sums its own part of the weights' gradients, so that the
  // result does not depend on the thread count.
  static constexpr int64_t kBlockTokens = 64;

  Tensors Saved() const { return {x[0], x[1], weights[0], weights[1], cos, sin, scales}; }
  static FusedNorm From(const Tensors& saved, bool spans_heads, double epsilon) {
    return {{saved[0], saved[1]}, {saved[2], saved[3]},       saved[4], saved[5], saved[6],
            spans_heads,          static_cast<float>(epsilon)};
  }

  // Calls `visit` for each token of the queries (part 0) and then of the keys, with the index of
  // its first head in `scales`. For the planner, `visit` makes `passes` passes over each part.
  template <typename Visit>
  void ForEachToken(int passes, const Visit& visit) const {
    for (size_t part = 0; part < 2; ++part) {
      const at::Tensor rows = TokenRows(x.at(part));
      Launch({rows}, {.bytes = (passes - 1) * BytesOf(rows)}, [&] {
        WithElement(rows, [&]<typename T>() {
          const TokenHeads<T> heads(rows, x[0].size(3), cos, sin);
          const T* const weight = At<T>(weights.at(part));
          auto* const all = At<float>(scales);
          const int64_t stride = scales.size(1);
          const int64_t first = part == 0 ? 0 : x[0].size(2);
          const int64_t tokens = rows.size(0);
          ForRows(CeilDiv(tokens, kBlockTokens), kBlockTokens * rows.size(1), [&](Range blocks) {
            const int64_t end = std::min(tokens, blocks.end * kBlockTokens);
            for (int64_t token = blocks.begin * kBlockTokens; token < end; ++token) {
              const int64_t index = token * stride + first;
              visit(
                  kernels::NormedHeads<T>{heads[token], weight, spans_heads, epsilon, all + index},
                  part, token, index);
            }
          });
        });
      });
    }
  }

  gpu::NormRope OnGpu(const gpu::Rope& rope, bool sums_only) const {
    return {rope,        {MatrixOf(weights[0]), MatrixOf(weights[1])},
            spans_heads, sums_only,
            epsilon,     DataOf<float>(scales)};
  }

  // With `sums_only`, it only writes each head's sum of squares to `scales`.
  Tensors Forward(const at::Tensor& values, bool sums_only) const {
    if (IsOnGpu(values)) {
      const GpuRotation on({x[0], x[1], values}, cos, sin, 1, AlignedTokenRows);
      Launch(
          OnGpu(on.kernel, sums_only),
          {on.inputs[0], on.inputs[1], sums_only ? at::Tensor() : on.inputs[2], cos, sin, scales},
          sums_only ? Cost() : on.writes);
      return on.results;
    }
    const auto like = [](const at::Tensor& t) { return at::empty(t.sizes(), t.options()); };
    Tensors y = {like(x[0]), like(x[1])};
    ForEachToken(sums_only ? 1 : 2, [&]<typename T>(const kernels::NormedHeads<T>& in, size_t part,
                                                    int64_t token, int64_t /*index*/) {
      const int64_t first = token * in.rope.heads * in.rope.head_dim;
      kernels::NormRope(in, sums_only ? nullptr : FirstOf<T>(y[part]) + first);
    });
    return y;
  }

  // Returns the gradients of the inputs, and fills `parts` with partial sums of the weights'. With
  // `sums_only`, it only writes `dots`.
  Tensors Gradients(const Tensors& dy, const at::Tensor& dots, const Tensors& parts,
                    bool sums_only) const {
    if (IsOnGpu(dots)) {
      const GpuRotation on(dy, cos, sin, -1, AlignedTokenRows);
      const Tensors rows = {AlignedTokenRows(x[0]), AlignedTokenRows(x[1])};
      const double writes = on.writes.bytes + BytesOf(parts[0]) + BytesOf(parts[1]);
      Launch(gpu::NormRopeBackward{OnGpu(on.kernel, sums_only),
                                   {MatrixOf(rows[0]), MatrixOf(rows[1])},
                                   DataOf<float>(dots),
                                   {MatrixOf(parts[0]), MatrixOf(parts[1])}},
             {on.inputs[0], on.inputs[1], sums_only ? at::Tensor() : on.inputs[2], rows[0], rows[1],
              cos, sin, scales},
             {.bytes = sums_only ? 0 : writes});
      return on.results;
    }
    const Tensors dense = {Dense(dy[0]), Dense(dy[1])};
    Tensors dx = {at::empty_like(dense[0]), at::empty_like(dense[1])};
    ForEachToken(sums_only ? 2 : 3, [&]<typename T>(const kernels::NormedHeads<T>& in, size_t part,
                                                    int64_t token, int64_t index) {
      const int64_t first = token * in.rope.heads * in.rope.head_dim;
      kernels::NormRopeBackward(
          in, FirstOf<T>(dense[part]) + first, FirstOf<float>(dots) + index,
          sums_only ? nullptr : FirstOf<T>(dx[part]) + first,
          FirstOf<float>(parts[part]) + token / kBlockTokens * parts[part].size(1));
    });
    return dx;
  }

  std::array<at::Tensor, 2> x;
  std::array<at::Tensor, 2> weights;  // One row each.
  at::Tensor cos;
  at::Tensor sin;
  at::Tensor scales;  // [tokens, query heads + key heads]
  bool spans_heads;
  float epsilon;
};

// The inputs are the two weights, and then the queries, the keys and on a GPU the values.
Tensors FusedNormBackward(const Backward& in, const QkNorm& norm) {
  // Enough threads for an H100. It is fixed so that the sums are the same on every GPU.
  constexpr int64_t kMaxGroups = 512;
  const FusedNorm fused = FusedNorm::From(in.saved, norm.spans_heads(), norm.epsilon);
  const int64_t tokens = fused.scales.size(0);
  const at::TensorOptions floats = fused.scales.options();
  Tensors parts;
  for (size_t i = 0; i < 2; ++i) {
    const at::Tensor& x = fused.x.at(i);
    parts.push_back(
        IsOnGpu(x)
            ? at::empty({std::min(kMaxGroups, CeilDiv(tokens, 8)), x.size(2) * x.size(3)}, floats)
            : at::zeros({CeilDiv(tokens, FusedNorm::kBlockTokens), fused.weights.at(i).numel()},
                        floats));
  }
  at::Tensor dots = at::empty_like(fused.scales);
  if (norm.spans_heads()) {
    fused.Gradients(in.grads, dots, parts, /*sums_only=*/true);
    dots = OverAllHeads(dots, fused.x[0].size(2), norm) * norm.shares;
  }
  const Tensors dx = fused.Gradients(in.grads, dots, parts, /*sums_only=*/false);
  Tensors dweights;
  for (size_t i = 0; i < 2; ++i) {
    const int64_t width = fused.weights.at(i).numel();
    dweights.push_back(
        FillGradients(in, i, {width}, {}, floats, [&](const at::Tensor& target, bool adds) {
          SumRows(parts[i].view({-1, width}), target, adds, Kernels::kFast);
        })[0]);
  }
  return Joined(dweights, dx);
}

Tensors NormalizeAndRotate(Tensors qkv, QkNorm norm, const at::Tensor& cos, const at::Tensor& sin) {
  CheckDevices({qkv[0], norm.weights[0], norm.weights[1], cos, sin});
  const auto row = [](const at::Tensor& weight) {
    return AlignedCopyOf(Dense(weight).unsqueeze(0));
  };
  const Tensors tables = FloatTables(cos, sin);
  const at::Tensor& queries = qkv[0];
  FusedNorm fused = FusedNorm::From(
      {queries, qkv[1], row(norm.weights[0]), row(norm.weights[1]), tables[0], tables[1],
       at::empty({queries.size(0) * queries.size(1), queries.size(2) + qkv[1].size(2)},
                 tables[0].options())},
      norm.spans_heads(), norm.epsilon);
  if (norm.spans_heads()) {
    fused.Forward(qkv[2], /*sums_only=*/true);
    fused.scales =
        (OverAllHeads(fused.scales * norm.shares, queries.size(2), norm) + norm.epsilon).rsqrt();
  }
  const Tensors y = fused.Forward(qkv[2], /*sums_only=*/false);
  Tensors inputs = {std::exchange(norm.weights[0], {}), std::exchange(norm.weights[1], {})};
  inputs.insert(inputs.end(), qkv.begin(), qkv.begin() + std::ssize(y));
  std::ranges::copy(
      Differentiable("NormRope", inputs, y, fused.Saved(),
                     [norm](const Backward& in) { return FusedNormBackward(in, norm); }),
      qkv.begin());
  return qkv;
}

}  // namespace

at::Tensor Rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                Kernels kernels) {
  CheckTables(x, cos, sin);
  const int64_t half = cos.size(-1);
  if (half == 0) return x;
  if (Choose(Op::kRope, kernels, x) != Form::kReference) return Rotated({x}, cos, sin)[0];
  const Tensors parts = Widened(x).split_with_sizes({half, half, x.size(3) - 2 * half}, -1);
  const at::Tensor c = cos.unsqueeze(-2);
  const at::Tensor s = sin.unsqueeze(-2);
  return at::cat({parts[0] * c - parts[1] * s, parts[1] * c + parts[0] * s, parts[2]}, -1)
      .to(x.dtype());
}

Tensors RopeQkv(const Tensors& qkv, const at::Tensor& cos, const at::Tensor& sin, Kernels kernels) {
  TORCH_CHECK(qkv.size() == 3, "RopeQkv takes queries, keys and values");
  CheckTables(qkv[0], cos, sin);
  if (Choose(Op::kRope, kernels, qkv[0]) == Form::kGpuKernel && AreAlike(qkv)) {
    return Rotated(qkv, cos, sin);
  }
  const at::Tensor query = Rope(qkv[0], cos, sin, kernels);
  return {query, Rope(qkv[1], cos, sin, kernels), qkv[2]};
}

Tensors NormRopeQkv(const Tensors& qkv, const QkNorm& norm, const at::Tensor& cos,
                    const at::Tensor& sin, Kernels kernels) {
  TORCH_CHECK(qkv.size() == 3, "NormRopeQkv takes queries, keys and values");
  CheckTables(qkv[0], cos, sin);
  bool fits = AreAlike(qkv);
  for (size_t i = 0; i < 2; ++i) {
    const at::Tensor& weight = norm.weights.at(i);
    const int64_t width = qkv[i].size(3) * (norm.spans_heads() ? qkv[i].size(2) : 1);
    TORCH_CHECK(weight.sizes() == at::IntArrayRef{width}, "A norm of width ", width,
                " cannot use a weight of shape ", weight.sizes());
    fits &= weight.dtype() == qkv[i].dtype();
  }
  const Form form = Choose(Op::kNormRope, kernels, qkv[0]);
  if (fits && (form == Form::kCpuKernel ||
               (form == Form::kGpuKernel && cos.size(-1) % gpu::kPackSize == 0))) {
    return NormalizeAndRotate(qkv, norm, cos, sin);
  }
  return RopeQkv(NormalizeByAten(qkv, norm), cos, sin, kernels);
}

}  // namespace tessera::ops

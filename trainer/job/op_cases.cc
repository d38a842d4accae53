#include "trainer/job/op_cases.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <numeric>

#include "autograd/fp8.h"
#include "autograd/matmul.h"
#include "autograd/ops/convolution.h"
#include "autograd/ops/delta_rule.h"
#include "autograd/ops/experts.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/matmul.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/update.h"
#include "autograd/random.h"

namespace tessera {
namespace {

using ops::Op;

// Chooses each size for the small case or for the large one.
struct Sizes {
  int64_t Pick(int64_t small, int64_t large) const { return tokens == 0 ? small : large; }
  int64_t Rows() const { return Pick(72, tokens); }

  int64_t tokens;
  int64_t width;
};

at::TensorOptions Wide(const at::Tensor& x) {
  return x.options().dtype(at::toOpMathType(x.scalar_type()));
}
at::Tensor Count(int64_t count, const at::Tensor& like) {
  return at::arange(count, like.options().dtype(at::kLong));
}

double Product(std::initializer_list<int64_t> factors) {
  return std::accumulate(factors.begin(), factors.end(), 1.0, std::multiplies<>());
}

OpCase AttentionCase(Sizes s, bool is_local) {
  const int64_t length = s.Pick(150, s.tokens / 4);
  const int64_t batch = s.Pick(2, 4);
  const int64_t heads = s.Pick(4, 32);
  const int64_t kv_heads = s.Pick(2, 8);
  const int64_t document = s.Pick(67, std::min<int64_t>(length, 512));
  const auto run = [=](const Tensors& x, Kernels kernels) -> Tensors {
    const auto attend = [&](const at::Tensor& positions, int64_t window,
                            const at::Tensor& sinks = {}) {
      return ops::CausalAttention(
                 x[0], x[1], x[2], kernels,
                 ops::Visibility::Of({positions}, length, window, x[0], s.width, kernels),
                 {.sinks = sinks})
          .output;
    };
    const at::Tensor positions =
        is_local ? (at::arange(length) % document).expand({batch, length}) : at::Tensor();
    if (s.tokens > 0) return {attend(positions, length)};
    const at::Tensor sinks = Count(heads, x[0]).to(x[0].dtype());
    if (!is_local) return {attend({}, length), attend({}, length, sinks)};
    return {attend(positions, length), attend(positions, 40, sinks), attend({}, 40)};
  };
  return {.shapes = {{batch, length, heads, s.width},
                     {batch, length, kv_heads, s.width},
                     {batch, length, kv_heads, s.width}},
          .run = run,
          .flops = Product({7, batch, length, heads, s.width, is_local ? document : length})};
}

OpCase LineAttentionCase(Sizes s) {
  const int64_t length = s.Pick(37, 256);
  const std::vector<int64_t> shape = {1, s.Pick(3, s.tokens / 64), length, s.Pick(2, 4), s.width};
  const auto run = [s](const Tensors& x, Kernels kernels) -> Tensors {
    const at::Tensor hidden =
        (Count(x[0].size(2), x[0]) % 5).eq(4).expand(x[0].sizes().slice(0, 3));
    const at::Tensor key_bias = hidden.to(Wide(x[0])) * -1e9;
    Tensors results = {ops::LineAttention(x[0], x[1], x[2], key_bias, x[3], kernels)};
    if (s.tokens > 0) return results;
    // As within the columns of an alignment: transposed slices of one matmul, and no bias.
    const Tensors parts = at::cat({x[0], x[1], x[2]}, 3).transpose(1, 2).chunk(3, 3);
    results.push_back(ops::LineAttention(parts[0], parts[1], parts[2], {}, {}, kernels));
    return results;
  };
  return {.shapes = {shape, shape, shape, {1, shape[3], length, length}},
          .run = run,
          .flops = Product({14, shape[1], length, length, shape[3], s.width})};
}

// The decays range from near 0 to near 1, and a document starts within a chunk.
OpCase DeltaRuleCase(Sizes s) {
  const int64_t length = s.Pick(150, s.tokens);
  const int64_t heads = s.Pick(2, 32);
  const int64_t value_dim = s.Pick(20, s.width);
  const auto run = [=](const Tensors& x, Kernels kernels) -> Tensors {
    const at::Tensor starts = Count(length, x[0]).eq(100).unsqueeze(1);
    const at::Tensor log_decay = -(x[3].to(Wide(x[3])) * 2 - 4).exp();
    const auto [output, state] =
        ops::GatedDeltaRule({x[0], x[1], x[2], log_decay.masked_fill(starts, -INFINITY),
                             x[4].to(Wide(x[4])).sigmoid(), x[5].to(Wide(x[5]))},
                            kernels);
    return {output, state};
  };
  const std::vector<int64_t> keys = {1, length, heads / 2, s.width};
  const std::vector<int64_t> gates = {1, length, heads};
  return {
      .shapes =
          {keys, keys, {1, length, heads, value_dim}, gates, gates, {1, heads, s.width, value_dim}},
      .run = run,
      .flops = Product({18, length, heads, s.width, value_dim})};
}

OpCase ConvolutionCase(Sizes s) {
  const int64_t channels = s.Pick(88, 4096);
  const auto run = [](const Tensors& x, Kernels kernels) -> Tensors {
    const at::Tensor positions = (Count(x[0].size(1), x[0]) % 67).expand({2, -1});
    return {ops::CausalConvolution(x[0], x[1], positions, kernels)};
  };
  return {{{2, s.Pick(75, s.tokens / 2), channels}, {channels, 4}}, run};
}

// Accumulates matmuls into a wider sum, as for a weight's gradient.
OpCase MatmulCase(Sizes s) {
  const int64_t width = s.Pick(40, s.tokens / 4);
  const auto run = [](const Tensors& x, Kernels kernels) -> Tensors {
    const at::Tensor sum = at::empty({x[0].size(1), x[1].size(1)}, Wide(x[0]));
    ops::Multiply(sum, {{x[0].t(), x[1]}}, kernels);
    ops::Multiply(sum, {{x[1].t(), x[0]}}, kernels, sum);
    return {sum};
  };
  return {.shapes = {{s.Rows(), width}, {s.Rows(), width}},
          .run = run,
          .is_differentiable = false,
          .flops = Product({4, s.Rows(), width, width})};
}

// In the small case, one expert has no rows.
OpCase GroupedMatmulCase(Sizes s) {
  const std::vector<int64_t> rows =
      s.tokens == 0 ? std::vector<int64_t>{37, 0, 70, 21} : std::vector<int64_t>(16, s.tokens / 8);
  const int64_t all = std::reduce(rows.begin(), rows.end());
  const int64_t hidden = s.Pick(64 + s.width % 64, s.tokens / 16);
  const int64_t dim = s.Pick(48, s.tokens / 8);
  const auto run = [rows](const Tensors& x, Kernels kernels) -> Tensors {
    const Tensors weights = x[1].flatten(0, 1).unbind();
    if (ops::CanGroup(weights, 2, kernels)) {
      const at::Tensor ends = at::tensor(rows).cumsum(0, at::kInt).to(x[0].device());
      return ops::GroupedLinears(x[0], weights, 2, ends);
    }
    Tensors products;
    for (int64_t i = 0; const at::Tensor& part : x[0].split_with_sizes(rows)) {
      products.push_back(at::linear(part, x[1][i++].flatten(0, 1)));
    }
    return at::cat(products).chunk(2, 1);
  };
  return {.shapes = {{all, dim}, {std::ssize(rows), 2, hidden, dim}},
          .run = run,
          .flops = Product({12, all, hidden, dim})};
}

OpCase Fp8MatmulCase(Sizes s) {
  const int64_t width = s.Pick(48, s.tokens / 2);
  return {.shapes = {{s.Pick(64, s.tokens), width}, {width, width}},
          .run = [](const Tensors& x,
                    Kernels kernels) { return Matmul(x[0], {x[1]}, {kernels, Group()}); },
          .flops = Product({6, s.Pick(64, s.tokens), width, width})};
}

Tensors CastToFp8(const Tensors& x, Kernels /*kernels*/) {
  Tensors results;
  for (const at::ScalarType format : {fp8::kValues, fp8::kGradients}) {
    const at::Tensor scale = fp8::Scales(fp8::AbsMax(x), format)[0];
    const auto [quantized, other_order] = fp8::QuantizeWithTranspose(x[0], scale, format);
    results.insert(results.end(),
                   {scale, quantized, other_order.defined() ? other_order : quantized});
  }
  return results;
}

Tensors Normalize(const Tensors& x, Kernels kernels) {
  const auto [sum, normed] = ops::AddNorm(x[0], x[1], x[2], {}, 1e-5, kernels);
  return {ops::Norm(sum, x[2], x[3], 1e-5, kernels), normed};
}

// In the small case, some inputs are beyond the limit of kClampedSilu.
OpCase GateCase(Sizes s, const std::vector<int64_t>& matrix) {
  const auto run = [s](const Tensors& x, Kernels kernels) -> Tensors {
    const at::Tensor mask = (Count(x[0].size(0), x[0]) % 3).ne(0).unsqueeze(1).to(x[0].dtype());
    Tensors results = {ops::Glu(Activation::kSilu, x[0], x[1], kernels),
                       ops::Gate(x[0], x[1], mask, kernels, /*by_channel=*/true)};
    if (s.tokens > 0) return results;
    return Joined(results, {ops::Glu(Activation::kGeluTanh, x[0], x[1], kernels),
                            ops::Glu(Activation::kClampedSilu, x[0] * 4, x[1] * 4, kernels) / 16});
  };
  return {{matrix, matrix}, run};
}

// The cosines and sines that rotate 2 * half features of the heads of `x`.
Tensors Tables(const at::Tensor& x, int64_t half) {
  const at::Tensor angles = (Count(x.size(1) * half, x) % 101).to(Wide(x)).view({x.size(1), half});
  return {angles.cos(), angles.sin()};
}

// The small case also rotates only a part of each head.
OpCase RopeCase(Sizes s) {
  const int64_t width = s.Pick(32, 128);
  const auto heads = [&](int64_t count) {
    return std::vector<int64_t>{2, s.Rows() / 2, count, width};
  };
  const auto run = [=](const Tensors& x, Kernels kernels) {
    const auto rotate = [&](int64_t half) {
      const Tensors tables = Tables(x[0], half);
      return ops::RopeQkv(x, tables[0], tables[1], kernels);
    };
    return s.tokens > 0 ? rotate(width / 2) : Joined(rotate(width / 2), rotate(width / 4));
  };
  return {{heads(s.Pick(4, 32)), heads(s.Pick(2, 8)), heads(s.Pick(2, 8))}, run};
}

// The small case also has a norm that spans the heads.
OpCase NormRopeCase(Sizes s) {
  const int64_t queries = s.Pick(3, 32);
  const int64_t keys = s.Pick(2, 8);
  const auto heads = [&](int64_t count) {
    return std::vector<int64_t>{2, s.Pick(13, s.tokens / 2), count, s.width};
  };
  const auto run = [=](const Tensors& x, Kernels kernels) {
    const Tensors qkv(x.begin(), x.begin() + 3);
    const Tensors tables = Tables(x[0], s.width / 2);
    const auto apply = [&](const ops::QkNorm& norm) {
      return ops::NormRopeQkv(qkv, norm, tables[0], tables[1], kernels);
    };
    const Tensors each = apply({{x[3][0], x[4][0]}, 1e-5});
    const at::Tensor shares = at::full({queries + keys}, 0.5 / s.width, Wide(x[0]));
    return s.tokens > 0 ? each
                        : Joined(each, apply({{x[3].flatten(), x[4].flatten()}, 1e-5, shares}));
  };
  return {{heads(queries), heads(keys), heads(keys), {queries, s.width}, {keys, s.width}}, run};
}

Tensors CrossEntropy(const Tensors& x, Kernels kernels) {
  const at::Tensor targets = Count(x[0].size(0), x[0]) * 7 % x[0].size(1) - 1;
  const at::Tensor logits = x[0].detach().clone();
  return {ops::SoftmaxStatistics(x[0], targets, kernels),
          ops::CrossEntropyInPlace(logits, targets, kernels), logits};
}

Tensors SumGradients(const Tensors& x, Kernels kernels) {
  const at::Tensor sums = at::ones({x[0].size(1)}, Wide(x[0]));
  const at::Tensor scaled = at::ones(x[0].sizes(), Wide(x[0]));
  ops::SumRows(x[0], sums, /*adds=*/true, kernels);
  ops::Accumulate(x[0], at::full({}, 0.5, Wide(x[0])), scaled, /*adds=*/true, kernels);
  return {sums.to(x[0].dtype()), scaled};
}

Tensors Route(const Tensors& x, Kernels kernels) {
  const auto [probabilities, choices, gates] = ops::Route(x[0], 4, {}, kernels);
  return {probabilities, gates, x[0].detach().gather(1, choices)};
}

Tensors Permute(const Tensors& x, Kernels kernels) {
  constexpr int64_t kPrime = 1'000'003;
  const int64_t count = x[1].numel();
  const at::Tensor places = Count(count, x[0]) * kPrime % count;
  const ops::Permutation order{at::empty_like(places).scatter_(0, places, Count(count, x[0])),
                               places};
  const at::Tensor rows = ops::Permute(x[0], order, x[1].size(1), kernels);
  return {rows, ops::Combine(rows, order, x[1], kernels)};
}

// The inputs are the weights, the gradient and both moments.
Tensors Update(const Tensors& x, Kernels kernels) {
  const Tensors state = {x[0].clone(), x[2].clone(), x[3].square(),
                         at::empty_like(x[0], at::kBFloat16)};
  const auto parts = [](const at::Tensor& whole) { return whole.tensor_split(3); };
  const at::Tensor norm = ops::SumOfSquares(parts(x[1]), kernels).sqrt();
  ops::AdamWUpdate(
      {2, 0.1, 0.9, 0.95, 1e-3, 0.2, ops::ClipFactor(norm, 10), norm.lt(0)},
      {parts(state[0]), parts(x[1]), parts(state[1]), parts(state[2]), parts(state[3])}, kernels);
  return Joined(state, {norm});
}

// The inputs are the weights, the gradient and the momentum. The parts differ in their alignment,
// and the second step is skipped.
Tensors UpdateByMuon(const Tensors& x, Kernels kernels) {
  const Tensors state = {x[0].clone(), x[2].clone(), at::empty_like(x[0], at::kBFloat16)};
  const at::Tensor scale = at::full({}, 0.5, x[0].options().dtype(at::kDouble));
  const int64_t cut = x[0].numel() / 16 * 8;
  for (const int number : {0, 1, 2}) {
    const ops::MuonStep step{0.1, 0.2, 0.9, /*nesterov=*/number == 0, scale, scale.gt(number != 1)};
    for (const Range range : {Range{0, cut}, Range{cut, cut + 3}, Range{cut + 3, x[0].numel()}}) {
      const auto part = [&](const at::Tensor& whole) {
        return whole.slice(0, range.begin, range.end);
      };
      const at::Tensor direction =
          ops::UpdateMomentum(step, part(x[1]), part(state[1]), x[0].scalar_type(), kernels);
      ops::Descend(step, direction, 3, part(state[0]), part(state[2]), kernels);
    }
  }
  const ops::MuonStep last{0.1, 0.2, 0.9, /*nesterov=*/true, scale, scale.gt(1)};
  const at::Tensor narrow = ops::UpdateMomentum(last, x[1], x[2].clone(), at::kBFloat16, kernels);
  const at::Tensor moved = x[0].clone();
  ops::Descend(last, x[0].sign().to(at::kBFloat16), 3, moved, {}, kernels);
  return Joined(state, {narrow, moved});
}

Tensors Draw(const Tensors& x, Kernels /*kernels*/) {
  const int64_t count = x[0].numel();
  const Box box{{3, count + 5}, {{1, 2}, {5, count + 5}}};
  return {RandomNormal({1, "check", 2}, box, {0, count}, x[0].device())};
}

}  // namespace

OpCase CaseFor(const ops::OpUse& use, int64_t tokens) {
  const Sizes s{tokens, use.width};
  const std::vector<int64_t> matrix = {s.Rows(), s.Pick(88, 4096)};
  switch (use.op) {
    case Op::kAttention:
    case Op::kLocalAttention:
      return AttentionCase(s, use.op == Op::kLocalAttention);
    case Op::kLineAttention:
      return LineAttentionCase(s);
    case Op::kDeltaRule:
      return DeltaRuleCase(s);
    case Op::kConvolution:
      return ConvolutionCase(s);
    case Op::kMatmul:
      return MatmulCase(s);
    case Op::kGroupedMatmul:
      return GroupedMatmulCase(s);
    case Op::kFp8Matmul:
      return Fp8MatmulCase(s);
    case Op::kFp8Cast:
      return {{matrix}, CastToFp8, /*is_differentiable=*/false, /*is_exact=*/true};
    case Op::kNorm:
      return {{{s.Rows(), s.width}, {s.Rows(), s.width}, {s.width}, {s.width}}, Normalize};
    case Op::kGate:
      return GateCase(s, matrix);
    case Op::kRope:
      return RopeCase(s);
    case Op::kNormRope:
      return NormRopeCase(s);
    case Op::kCrossEntropy:
      return {{{s.Pick(9, tokens / 8), s.Pick(2056, 32000)}}, CrossEntropy};
    case Op::kEmbedding:
      return {{matrix}, [](const Tensors& x, Kernels kernels) -> Tensors {
                const int64_t rows = x[0].size(0);
                return {ops::Embedding(x[0], Count(rows, x[0]).square() % (rows + 2) - 1, kernels)};
              }};
    case Op::kGradientSum:
      return {{{s.Pick(800, tokens), s.Pick(24, 4096)}}, SumGradients, /*is_differentiable=*/false};
    case Op::kTranspose:
      return {{{1, matrix[0], matrix[1]}}, [](const Tensors& x, Kernels kernels) -> Tensors {
                return {ops::Transpose(x[0], kernels),
                        ops::Transpose(x[0].unflatten(2, {-1, 8}), kernels)};
              }};
    case Op::kRouting:
      return {{{s.Rows(), s.Pick(37, 64)}}, Route};
    case Op::kPermutation:
      return {{matrix, {s.Rows(), 3}}, Permute};
    case Op::kAdamW:
      return {std::vector(4, std::vector{s.Pick(3108, matrix[0] * matrix[1])}), Update,
              /*is_differentiable=*/false};
    case Op::kMuon:
      return {std::vector(3, std::vector{s.Pick(3104, matrix[0] * matrix[1] / 4)}), UpdateByMuon,
              /*is_differentiable=*/false};
    case Op::kRandom:
      break;
  }
  return {{{s.Pick(301, matrix[0] * matrix[1] / 4)}},
          Draw,
          /*is_differentiable=*/false,
          /*is_exact=*/true};
}

at::ScalarType DtypeFor(Op op, at::ScalarType dtype) {
  if (op == Op::kRandom) return at::kFloat;
  return op == Op::kAdamW || op == Op::kMuon || op == Op::kRouting ? at::toOpMathType(dtype)
                                                                   : dtype;
}

}  // namespace tessera

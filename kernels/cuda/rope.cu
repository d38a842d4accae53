// RoPE on the queries and keys in one launch, with or without an RMSNorm before it. The values are
// copied too, so the same pass splits the result of a fused QKV matmul, and in backward
// concatenates the three gradients for that matmul.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// One thread's work on a token: two packs of one head that rotate with each other.
template <typename P>
struct PackPair {
  using Angles = Pack<float, P::kSize>;

  // `head` counts over the queries, keys and values. `pair` is below head_dim / 2.
  __device__ PackPair(const Rope& k, int64_t head, int64_t pair) : feature(pair) {
    for (first = head * k.head_dim; first >= k.x[part].columns; ++part) first -= k.x[part].columns;
    first += pair < k.half ? pair : pair + k.half;
    second = first + (pair < k.half ? k.half : k.head_dim / 2 - k.half);
  }

  __device__ void Rotate(const Rope& k, int64_t row, P& low, P& high) const {
    if (part == 2 || feature >= k.half) return;
    const int64_t angles = PlaceOf(row, k.table_rows).column * k.half + feature;
    const auto cos = Angles::Load(k.cos + angles);
    const auto sin = Angles::Load(k.sin + angles);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      const float turned = low[i] * cos[i] - high[i] * sin[i] * k.direction;
      high[i] = high[i] * cos[i] + low[i] * sin[i] * k.direction;
      low[i] = turned;
    }
  }

  int64_t feature;
  int part = 0;   // 0 for the queries, 1 for the keys and 2 for the values.
  int64_t first;  // The columns of the two packs in that part.
  int64_t second;
};

__host__ __device__ int64_t ColumnsOf(const Rope& k) {
  return k.x[0].columns + k.x[1].columns + k.x[2].columns;
}

template <typename P>
__global__ void RopeKernel(const __grid_constant__ Rope k) {
  const auto [row, column] = P::Own(ColumnsOf(k) / 2);
  if (row >= k.x[0].rows) return;
  const auto [head, pair] = PlaceOf(column, k.head_dim / 2);
  const PackPair<P> own(k, head, pair);
  P low = P::Load(k.x[own.part], {row, own.first});
  P high = P::Load(k.x[own.part], {row, own.second});
  own.Rotate(k, row, low, high);
  low.Store(k.y[own.part], {row, own.first});
  high.Store(k.y[own.part], {row, own.second});
}

// The lanes of a warp that share a head: the smallest power of two with a lane for each PackPair.
__host__ __device__ int LanesPerHead(const Rope& k) {
  int lanes = 1;
  while (lanes < k.head_dim / 2 / kPackSize) lanes *= 2;
  return lanes;
}

// A thread's place in a grid of [rows, heads, lanes], and its packs of the norm's weight.
template <typename P>
struct HeadLane {
  __device__ explicit HeadLane(const NormRope& k)
      : lanes(LanesPerHead(k.rope)),
        lane(threadIdx.x & (lanes - 1)),
        place(PlaceOf(ThreadNumber() / lanes, ColumnsOf(k.rope) / k.rope.head_dim)),
        own(k.rope, place.column, int64_t{lane} * kPackSize),
        has_packs(lane < k.rope.head_dim / 2 / kPackSize),
        is_normed(has_packs && own.part < 2) {
    if (!is_normed) return;
    const Matrix& weight = k.weights[own.part];
    low_weight = P::Load(weight, {0, PlaceOf(own.first, weight.columns).column});
    high_weight = P::Load(weight, {0, PlaceOf(own.second, weight.columns).column});
  }

  // Loads this thread's packs of a row of `x`, or zeros unless `has`.
  __device__ void Load(bool has, const Matrix& x, int64_t row, P& low, P& high) const {
    low = has ? P::Load(x, {row, own.first}) : P{};
    high = has ? P::Load(x, {row, own.second}) : P{};
  }

  // The index of this head in `scales` and `dots`.
  __device__ int64_t Statistic(const Rope& k, int64_t row) const {
    return row * ((k.x[0].columns + k.x[1].columns) / k.head_dim) + place.column;
  }

  int lanes;
  int lane;
  Place place;
  PackPair<P> own;
  bool has_packs;
  bool is_normed;
  P low_weight = {};
  P high_weight = {};
};

// No thread returns before the shuffles, which need the whole warp.
template <typename P>
__global__ __launch_bounds__(kThreads) void NormRopeKernel(const __grid_constant__ NormRope k) {
  const Rope& rope = k.rope;
  const HeadLane<P> me(k);
  const int64_t row = me.place.row;
  const bool has = me.has_packs && row < rope.x[0].rows && (me.is_normed || !k.sums_only);
  P low;
  P high;
  me.Load(has, rope.x[me.own.part], row, low, high);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) sum += low[i] * low[i] + high[i] * high[i];
  sum = WarpSum(sum, me.lanes);
  if (!has) return;
  if (me.is_normed) {
    float* const statistic = k.scales + me.Statistic(rope, row);
    const bool is_given = k.spans_heads && !k.sums_only;
    const float scale = is_given ? *statistic : rsqrtf(sum / rope.head_dim + k.epsilon);
    if (me.lane == 0 && !is_given) *statistic = k.sums_only ? sum : scale;
    if (k.sums_only) return;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      low[i] *= scale * me.low_weight[i];
      high[i] *= scale * me.high_weight[i];
    }
    me.own.Rotate(rope, row, low, high);
  }
  low.Store(rope.y[me.own.part], {row, me.own.first});
  high.Store(rope.y[me.own.part], {row, me.own.second});
}

// Turns `g`, the gradient of the norm's result, into the gradient of `x`, and adds to `dweight`.
template <typename P>
__device__ void NormGradient(const P& x, const P& weight, float scale, float mean_dot, P& g,
                             Pack<float>& dweight) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const float normed = x[i] * scale;
    dweight[i] += g[i] * normed;
    g[i] = (g[i] * weight[i] - normed * scale * mean_dot) * scale;
  }
}

// A thread keeps its features and steps through the rows of its group, so that it sums the weight's
// gradient in registers.
template <typename P>
__global__ __launch_bounds__(kThreads) void NormRopeBackwardKernel(
    const __grid_constant__ NormRopeBackward k) {
  const Rope& rope = k.in.rope;
  const HeadLane<P> me(k.in);
  const int part = me.own.part;
  const int64_t group = me.place.row;
  const int64_t groups = k.parts[0].rows;
  const bool works = me.has_packs && group < groups && (me.is_normed || !k.in.sums_only);
  Pack<float> dlow = {};
  Pack<float> dhigh = {};
  for (int64_t row = group; row - group < rope.x[0].rows; row += groups) {
    const bool has = works && row < rope.x[0].rows;
    const bool norms = has && me.is_normed;
    P low;
    P high;
    P x_low;
    P x_high;
    me.Load(has, rope.x[part], row, low, high);
    me.Load(norms, k.inputs[part % 2], row, x_low, x_high);
    if (norms) me.own.Rotate(rope, row, low, high);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      dot += low[i] * me.low_weight[i] * x_low[i] + high[i] * me.high_weight[i] * x_high[i];
    }
    dot = WarpSum(dot, me.lanes);
    const int64_t statistic = me.Statistic(rope, row);
    if (k.in.sums_only && norms && me.lane == 0) k.dots[statistic] = dot;
    if (k.in.sums_only || !has) continue;
    if (norms) {
      const float mean = k.in.spans_heads ? k.dots[statistic] : dot / rope.head_dim;
      NormGradient(x_low, me.low_weight, k.in.scales[statistic], mean, low, dlow);
      NormGradient(x_high, me.high_weight, k.in.scales[statistic], mean, high, dhigh);
    }
    low.Store(rope.y[part], {row, me.own.first});
    high.Store(rope.y[part], {row, me.own.second});
  }
  if (k.in.sums_only || !works || !me.is_normed) return;
  dlow.Store(k.parts[part], {group, me.own.first});
  dhigh.Store(k.parts[part], {group, me.own.second});
}

unsigned BlocksForHeads(const Rope& k, int64_t rows) {
  return Blocks(rows * (ColumnsOf(k) / k.head_dim) * LanesPerHead(k));
}

}  // namespace

void Start(const Rope& k, Stream stream) {
  const auto table = [](const float* data) {
    return Matrix::OfFloats(const_cast<float*>(data), 0, 0, 0);
  };
  const int64_t pairs = k.x[0].rows * ColumnsOf(k) / 2;
  WithPack({k.x[0], k.x[1], k.x[2], k.y[0], k.y[1], k.y[2], table(k.cos), table(k.sin)},
           k.half | k.head_dim / 2, [&]<typename P>(P) {
             Run(RopeKernel<P>, Blocks(pairs / P::kSize), kThreads, stream, k);
           });
}

void Start(const NormRope& k, Stream stream) {
  WithWholePack(k.rope.x[0], [&]<typename P>(P) {
    Run(NormRopeKernel<P>, BlocksForHeads(k.rope, k.rope.x[0].rows), kThreads, stream, k);
  });
}

void Start(const NormRopeBackward& k, Stream stream) {
  WithWholePack(k.inputs[0], [&]<typename P>(P) {
    Run(NormRopeBackwardKernel<P>, BlocksForHeads(k.in.rope, k.parts[0].rows), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET

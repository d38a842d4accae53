// The Evoformer's attention within lines: softmax(q k^T * scale + key_bias + bias) v. Each warp
// handles one tile of one head of one line, and the logits are never written to memory. Backward
// avoids atomic adds by recomputing the logits three times: for dq, for dk and dv, and for dbias.
#include <cfloat>

#include "kernels/cuda/tile.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

constexpr int kLineWarps = 4;
constexpr int kLineThreads = kLineWarps * kWarpSize;

// One head of one line.
struct Head {
  __device__ BFloat16* Address(const Lines& x, int first) const {
    return x.data + sample * x.sample_stride + line * x.line_stride + first * x.row_stride +
           int64_t{head} * a.head_dim;
  }
  __device__ BFloat16Tile Load(const Lines& x, int first) const {
    return LoadTile(Address(x, first), x.row_stride, a.length - first, a.head_dim);
  }
  __device__ void Store(const BFloat16Tile& tile, const Lines& x, int first) const {
    StoreTile(tile, Address(x, first), x.row_stride, a.length - first, a.head_dim);
  }

  __device__ int64_t LineNumber() const { return int64_t{sample} * a.lines + line; }
  __device__ RowStatistics& Statistics(int query) const {
    return a.statistics[(LineNumber() * a.heads + head) * a.padded + query];
  }
  __device__ BFloat16Tile Bias(int query, int key) const {
    const int64_t row = (int64_t{sample} * a.heads + head) * a.padded + query;
    if (a.bias == nullptr) return {};
    return LoadTile(a.bias + row * a.padded + key, a.padded, kTile, kTile);
  }
  __device__ Pack<float> KeyBias(int key) const {
    return Pack<float>::Load(a.key_bias + LineNumber() * a.padded + key + TileColumn());
  }

  __device__ FloatTile Logits(const BFloat16Tile& q, const BFloat16Tile& k,
                              const BFloat16Tile& bias, const Pack<float>& key_bias) const {
    FloatTile s = MultiplyTransposed(q, k);
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 8;
      const int c = n % 8;
      s.values[i][c] = fmaf(s.values[i][c], a.scale, bias.At(i, c)) + key_bias[c];
    }
    return s;
  }

  const LineAttention& a;
  int sample;
  int line;
  int head;
};

// The tile that one warp works on. Across warps the tile varies fastest, then the head, then the
// line.
struct Task {
  __device__ explicit Task(const LineAttention& a) : head{a, 0, 0, 0} {
    const auto [heads, tile] =
        PlaceOf(int64_t{blockIdx.x} * kLineWarps + threadIdx.x / kWarpSize, a.padded / kTile);
    const auto [lines, own_head] = PlaceOf(heads, a.heads);
    const auto [sample, line] = PlaceOf(lines, a.lines);
    head.sample = sample, head.line = line, head.head = own_head, first = tile * kTile;
  }

  __device__ bool exists() const { return head.sample < head.a.batch; }

  Head head;
  int first;  // The first row of the tile.
};

unsigned TaskBlocks(const LineAttention& a) {
  return Blocks(int64_t{a.batch} * a.lines * a.heads * (a.padded / kTile), kLineWarps);
}

// Turns logits into probabilities, and the gradient of the probabilities into that of the logits.
__device__ void SoftmaxBackward(const RowStatistics (&rows)[4], FloatTile& s, FloatTile& ds) {
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int i = n / 8;
    const int c = n % 8;
    s.values[i][c] = Exp2(fmaf(s.values[i][c] - rows[i].max, kLog2E, -rows[i].log2_sum));
    ds.values[i][c] = s.values[i][c] * (ds.values[i][c] - rows[i].delta);
  }
}

__device__ void LoadStatistics(const Head& h, int query, RowStatistics (&rows)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto row = Read<float4>(&h.Statistics(query + TileRow(i)));
    rows[i] = {row.x, row.y, row.z};
  }
}

__global__ __launch_bounds__(kLineThreads,
                             3) void LineAttentionKernel(const __grid_constant__ LineAttention a) {
  const Task task(a);
  if (!task.exists()) return;
  const Head& h = task.head;
  const int query = task.first;
  const BFloat16Tile q = h.Load(a.q, query);
  FloatTile y = {};
  float max[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  float sum[4] = {};
  for (int key = 0; key < a.padded; key += kTile) {
    const BFloat16Tile k = h.Load(a.k, key);
    const BFloat16Tile v = h.Load(a.v, key);
    FloatTile s = h.Logits(q, k, h.Bias(query, key), h.KeyBias(key));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float most = max[i];
#pragma unroll
      for (int c = 0; c < 8; ++c) most = fmaxf(most, s.values[i][c]);
      most = WarpMax(most, kRowLanes);
      const float shrink = Exp(max[i] - most);
      max[i] = most;
      sum[i] *= shrink;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        sum[i] += s.values[i][c] = Exp(s.values[i][c] - most);
        y.values[i][c] *= shrink;
      }
    }
    y = MultiplyTransposed(Round(s), Transposed(v), y);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float total = WarpSum(sum[i], kRowLanes);
    const float share = 1 / total;
#pragma unroll
    for (int c = 0; c < 8; ++c) y.values[i][c] *= share;
    if (TileColumn() == 0) h.Statistics(query + TileRow(i)) = {max[i], log2f(total), 0};
  }
  h.Store(Round(y), a.y, query);
}

// Computes dq. It also writes RowStatistics::delta, which the next two kernels read.
__global__ __launch_bounds__(kLineThreads, 2) void LineAttentionQueryKernel(
    const __grid_constant__ LineAttentionBackward b) {
  const LineAttention& a = b.in;
  const Task task(a);
  if (!task.exists()) return;
  const Head& h = task.head;
  const int query = task.first;
  const BFloat16Tile q = h.Load(a.q, query);
  const BFloat16Tile dy = h.Load(b.dy, query);
  const BFloat16Tile y = h.Load(a.y, query);
  RowStatistics rows[4];
  LoadStatistics(h, query, rows);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float delta = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) delta += dy.At(i, c) * y.At(i, c);
    rows[i].delta = WarpSum(delta, kRowLanes);
    if (TileColumn() == 0) h.Statistics(query + TileRow(i)).delta = rows[i].delta;
  }
  FloatTile dq = {};
  for (int key = 0; key < a.padded; key += kTile) {
    const BFloat16Tile k = h.Load(a.k, key);
    const BFloat16Tile v = h.Load(a.v, key);
    FloatTile s = h.Logits(q, k, h.Bias(query, key), h.KeyBias(key));
    FloatTile ds = MultiplyTransposed(dy, v);
    SoftmaxBackward(rows, s, ds);
    dq = MultiplyTransposed(Round(ds), Transposed(k), dq);
  }
  h.Store(Round(dq, a.scale), b.dq, query);
}

__global__ __launch_bounds__(kLineThreads, 2) void LineAttentionKeyValueKernel(
    const __grid_constant__ LineAttentionBackward b) {
  const LineAttention& a = b.in;
  const Task task(a);
  if (!task.exists()) return;
  const Head& h = task.head;
  const int key = task.first;
  const BFloat16Tile k = h.Load(a.k, key);
  const BFloat16Tile v = h.Load(a.v, key);
  const Pack<float> key_bias = h.KeyBias(key);
  FloatTile dk = {};
  FloatTile dv = {};
  for (int query = 0; query < a.padded; query += kTile) {
    const BFloat16Tile q = h.Load(a.q, query);
    const BFloat16Tile dy = h.Load(b.dy, query);
    RowStatistics rows[4];
    LoadStatistics(h, query, rows);
    FloatTile s = h.Logits(q, k, h.Bias(query, key), key_bias);
    FloatTile ds = MultiplyTransposed(dy, v);
    SoftmaxBackward(rows, s, ds);
    dv = MultiplyTransposed(Transposed(Round(s)), Transposed(dy), dv);
    dk = MultiplyTransposed(Transposed(Round(ds)), Transposed(q), dk);
  }
  h.Store(Round(dk, a.scale), b.dk, key);
  h.Store(Round(dv), b.dv, key);
}

// Each warp accumulates one tile of the bias's gradient over one group of lines.
__global__ __launch_bounds__(kLineThreads, 2) void LineAttentionBiasKernel(
    const __grid_constant__ LineAttentionBackward b) {
  const LineAttention& a = b.in;
  const int tiles = a.padded / kTile;
  const auto [tile_row, key_tile] =
      PlaceOf(int64_t{blockIdx.x} * kLineWarps + threadIdx.x / kWarpSize, tiles);
  const auto [matrix, query_tile] = PlaceOf(tile_row, tiles);
  const auto [groups, head] = PlaceOf(matrix, a.heads);
  const auto [sample, group] = PlaceOf(groups, b.groups);
  if (sample >= a.batch) return;
  const int query = query_tile * kTile;
  const int key = key_tile * kTile;
  Head h{a, static_cast<int>(sample), static_cast<int>(group), static_cast<int>(head)};
  const BFloat16Tile bias = h.Bias(query, key);
  Pack<float> sums[4] = {};
  for (; h.line < a.lines; h.line += b.groups) {
    const BFloat16Tile q = h.Load(a.q, query);
    const BFloat16Tile k = h.Load(a.k, key);
    const BFloat16Tile dy = h.Load(b.dy, query);
    const BFloat16Tile v = h.Load(a.v, key);
    RowStatistics rows[4];
    LoadStatistics(h, query, rows);
    FloatTile s = h.Logits(q, k, bias, h.KeyBias(key));
    FloatTile ds = MultiplyTransposed(dy, v);
    SoftmaxBackward(rows, s, ds);
#pragma unroll
    for (int n = 0; n < 32; ++n) sums[n / 8][n % 8] += ds.values[n / 8][n % 8];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i].Store(b.dbias + (matrix * a.padded + query + TileRow(i)) * a.padded + key +
                  TileColumn());
  }
}

}  // namespace

void Start(const LineAttention& k, Stream stream) {
  Run(LineAttentionKernel, TaskBlocks(k), kLineThreads, stream, k);
}

void Start(const LineAttentionBackward& k, Stream stream) {
  Run(LineAttentionQueryKernel, TaskBlocks(k.in), kLineThreads, stream, k);
  Run(LineAttentionKeyValueKernel, TaskBlocks(k.in), kLineThreads, stream, k);
  if (k.dbias == nullptr) return;
  const int64_t tiles = k.in.padded / kTile;
  Run(LineAttentionBiasKernel,
      Blocks(tiles * tiles * k.in.heads * k.groups * k.in.batch, kLineWarps), kLineThreads, stream,
      k);
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET

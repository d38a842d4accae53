// The arguments of our GPU kernels. They take float32 or bfloat16, work in float32 and round once.
// None adds floats atomically, so each gives the same bits every time.
//
// Unless a comment says otherwise, a kernel's matrices have one shape and dtype and adjacent
// columns, and are not empty. An optional matrix has no data.
#pragma once

#include <cstdint>
#include <variant>

#include "kernels/adamw_factors.h"
#include "kernels/matrix.h"
#include "kernels/philox.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot index a std::array.
namespace tessera::gpu {

using kernels::Matrix;

// A thread reads and writes so many elements at once. A kernel that needs "aligned" matrices needs
// their widths, row strides and addresses to be multiples of this many elements.
inline constexpr int kPackSize = 8;

// It gives the very bits of the CPU.
struct Draw {
  philox::Request request;
  const int64_t* step;  // Unless it is null, this replaces the request's step.
  float* values;
};

struct GatedRows {
  bool is_swiglu;
  Matrix gate;
  Matrix values;
  const float* scales;  // One for each row, or null.
};

// `y` and `dy` may have adjacent rows instead, if all matrices and their transposes are aligned.
struct Gate {
  GatedRows in;
  Matrix y;
};

struct GateBackward {
  GatedRows in;
  Matrix dy;
  Matrix dgate;
  Matrix dvalues;
};

// A row is a token's heads. The queries and keys are rotated, and the values only moved. The keys
// and values may have no columns. The tables are [table_rows, half], and repeat down the rows.
struct Rope {
  Matrix x[3];
  Matrix y[3];
  const float* cos;
  const float* sin;
  int64_t table_rows;
  int64_t half;
  float direction;
};

// The rows of `logits` may be padded to whole packs, and the padding of `dlogits` is set to 0.
struct SoftmaxStatistics {
  Matrix logits;
  const int64_t* targets;
  float* statistics;  // [rows, 2]
};

struct SoftmaxStatisticsBackward {
  SoftmaxStatistics in;
  const float* grads;
  Matrix dlogits;  // It may be the logits.
};

// Gives each row's loss, and replaces the logits by its gradient. Both are 0 where a target is
// negative.
struct CrossEntropy {
  Matrix logits;
  const int64_t* targets;
  float* losses;
};

// RMSNorm, or with a bias LayerNorm, of x + branch. The matrices are aligned and contiguous.
inline constexpr int64_t kMaxNormWidth = 8192;

struct Norm {
  Matrix x;
  Matrix branch;  // Optional.
  Matrix weight;  // One row, as the optional bias is.
  Matrix bias;
  float epsilon;
  Matrix sum;  // If there is a branch.
  Matrix y;
  float* statistics;  // [rows, 2]: the mean and the reciprocal deviation.
};

struct NormBackward {
  Matrix x;  // With the branch.
  Matrix weight;
  const float* statistics;
  bool centers;
  Matrix dy;
  Matrix dsum;  // Optional. It is added to `dx`.
  Matrix dx;
  // Float32. Each row gets a partial sum of the weight's gradient, and if it `centers`, then one of
  // the bias's.
  Matrix parts;
};

// Cuts the rows of `x` into as many slabs as the float32 `sums` has rows, and sums each.
struct ColumnSums {
  Matrix x;
  Matrix sums;
  bool adds;
};

// Sets the float32 `target` to `x` times an optional scale, or adds that.
struct Accumulate {
  Matrix x;
  const float* scale;
  Matrix target;
  bool adds;
};

// Contiguous [batch, rows, columns] to [batch, columns, rows]. An element is 1, 2 or 4 bytes, and
// then both sizes are multiples of kPackSize, or it is a multiple of 16 bytes.
struct Transpose {
  const std::byte* x;
  std::byte* y;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t element_bytes;
};

// Attention within the lines of a grid, in bfloat16 with heads of 8, 16, 24 or 32 features.
inline constexpr int kTile = 32;

// Aligned [batch, lines, length, heads, head_dim], in which a position's heads are contiguous.
struct Lines {
  uint16_t* data;
  int64_t sample_stride;
  int64_t line_stride;
  int64_t row_stride;
};

// They are kept apart, since their sum would be lost to rounding in a line whose keys are all
// masked.
struct alignas(16) RowStatistics {
  float max;
  float log2_sum;
  float delta;  // dy . y, which backward writes.
};

struct LineAttention {
  int batch;
  int lines;
  int length;
  int padded;  // The length in whole tiles.
  int heads;
  int head_dim;
  float scale;
  Lines q, k, v, y;
  const float* key_bias;      // [batch, lines, padded], and -inf past the length.
  const uint16_t* bias;       // [batch, heads, padded, padded], or null.
  RowStatistics* statistics;  // [batch, lines, heads, padded]
};

struct LineAttentionBackward {
  LineAttention in;
  Lines dy, dq, dk, dv;
  int groups;    // Of lines, each with a partial sum.
  float* dbias;  // [batch, groups, heads, padded, padded], or null.
};

// Raises `*largest` to the largest magnitude in `x`. NaN counts as above all numbers.
struct Amax {
  Matrix x;
  float* largest;
};

// As fp8::Scales.
struct Fp8Scales {
  const float* largest;
  int count;
  bool is_e5m2;
  float* scales;
  int64_t stride;
};

// Divides by a power of two and rounds to fp8, into contiguous bytes. For the optional transpose,
// `x` and its transpose must be aligned.
struct Quantize {
  Matrix x;
  const float* scale;
  bool is_e5m2;
  uint8_t* values;
  uint8_t* transposed;
};

// A router's softmax, each token's top k, and their probabilities scaled to a sum of 1.
inline constexpr int kMaxTopK = 32;

struct Routing {
  int64_t tokens;
  int experts;
  int top_k;
  float* probabilities;  // [tokens, experts]
  int64_t* choices;      // [tokens, top_k], as the gates are.
  float* gates;
};

struct Route {
  const float* logits;
  bool has_choices;  // If so, they are read and not written.
  Routing routing;
};

struct RouteBackward {
  Routing routing;
  const float* dprobabilities;
  const float* dgates;
  float* dlogits;
};

// Token t goes with the rows places[t, 0] to places[t, copies - 1], each under an optional weight.
struct Copies {
  Matrix tokens;
  Matrix rows;
  const int64_t* places;
  const float* weights;
  int copies;
};

// Sets each token to the weighted sum of its rows. A place that is no row counts as zeros.
struct GatherRows {
  Copies of;
};

// Sets each row to its weighted token. With `dots` [tokens, copies], it also multiplies each token
// by its rows of `others`.
struct ScatterRows {
  Copies of;
  Matrix others;
  float* dots;
};

// Adds row order[i] of `dy` to row sorted_ids[i] of the float32 table, if it has that row.
struct EmbeddingBackward {
  Matrix dy;
  const int64_t* sorted_ids;
  const int64_t* order;
  Matrix dtable;
};

// What depends on the gradients' norm is read on the device.
struct AdamW {
  // A kernel's arguments may have 4 KiB.
  static constexpr int kMaxTensors = 72;

  struct Tensor {
    const float* gradient;
    float* weight;
    float* mean;
    float* mean_square;
    uint16_t* rounded;  // Gets the new weight in bfloat16, unless it is null.
    int64_t size;
  };

  kernels::AdamWFactors factors;
  const double* gradient_scale;
  const bool* skip;
  int count;
  Tensor tensors[kMaxTensors];
};

using Kernel =
    std::variant<Accumulate, AdamW, Amax, ColumnSums, CrossEntropy, Draw, EmbeddingBackward,
                 Fp8Scales, Gate, GateBackward, GatherRows, LineAttention, LineAttentionBackward,
                 Norm, NormBackward, Quantize, Rope, Route, RouteBackward, ScatterRows,
                 SoftmaxStatistics, SoftmaxStatisticsBackward, Transpose>;

}  // namespace tessera::gpu
// NOLINTEND(modernize-avoid-c-arrays)

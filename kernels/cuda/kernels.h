// Tessera's GPU kernels, each described by a struct of its arguments. Launch, in launch.h, runs
// one:
//
//   Launch(Amax{.x = matrix, .largest = maximum}, stream);
//
// The kernels take float32 or bfloat16, compute in float32 and round once. None adds floats
// atomically, so each produces the same bits on every run. Pointers are to device memory, which the
// caller owns.
//
// Unless a comment says otherwise, a kernel's matrices all have the same shape and dtype, have a
// column stride of 1, and are not empty. An optional matrix is left out by giving it null data.
#pragma once

#include <cstdint>
#include <variant>

#include "kernels/adamw_factors.h"
#include "kernels/convolution.h"
#include "kernels/gating.h"
#include "kernels/matrix.h"
#include "kernels/philox.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot index a std::array.
namespace tessera::gpu {

using kernels::Matrix;

// A thread reads and writes a "pack" of this many elements at once. A matrix is "aligned" if its
// width, row stride and address are multiples of this many elements.
inline constexpr int kPackSize = 8;

// Draws random numbers, bit for bit the same as on the CPU.
struct Draw {
  philox::Request request;
  const int64_t* step;  // Unless it is null, this replaces the request's step.
  float* values;
};

using kernels::GatedRows;

// `y` and `dy` may be column-major instead, if all matrices and their transposes are aligned.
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

// Rotary position embedding. `x` and `y` are the queries, keys and values, each
// [tokens, heads * head_dim]. The first 2 * half features of the queries' and keys' heads are
// rotated, and all else is only copied. The keys and values may have no columns. `cos` and `sin`
// are [table_rows, half], and token t uses row t % table_rows.
struct Rope {
  Matrix x[3];
  Matrix y[3];
  const float* cos;
  const float* sin;
  int64_t table_rows;
  int64_t head_dim;  // Even.
  int64_t half;
  float direction;
};

// Rope after an RMSNorm of the queries and of the keys. The matrices are aligned, and `half` and
// head_dim / 2 are multiples of kPackSize. A norm that spans the heads takes two launches each way:
// the first, with `sums_only`, writes each head's sum, and the second is given the statistic.
inline constexpr int64_t kMaxNormedHead = 512;

struct NormRope {
  Rope rope;
  Matrix weights[2];  // One row each, as wide as a head or, with `spans_heads`, as all heads.
  bool spans_heads;
  bool sums_only;
  float epsilon;
  // [tokens, query heads + key heads]: 1 / sqrt(mean square + epsilon), or the sums of squares.
  float* scales;
};

// `in.rope` maps the results' gradients to the inputs', with a direction of -1.
struct NormRopeBackward {
  NormRope in;
  Matrix inputs[2];
  // Shaped like the scales, for `spans_heads`: the sums of each input times the gradient of its
  // normalized value, and then their mean.
  float* dots;
  // Float32, as wide as the inputs. Each row receives a partial sum of the weight's gradient.
  Matrix parts[2];
};

// Computes each row's log-sum-exp and its target's logit. The rows of `logits` may be padded to
// whole packs, and backward sets the padding of `dlogits` to 0.
struct SoftmaxStatistics {
  Matrix logits;
  const int64_t* targets;
  float* statistics;  // [rows, 2]
};

struct SoftmaxStatisticsBackward {
  SoftmaxStatistics in;
  const float* grads;
  Matrix dlogits;  // May alias the logits.
};

// Writes each row's loss, and overwrites the logits with that loss's gradient. Both are 0 where the
// target is negative.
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
  Matrix sum;  // Receives x + branch, if there is a branch.
  Matrix y;
  float* statistics;  // [rows, 2]: the mean and 1 / sqrt(variance + epsilon).
};

struct NormBackward {
  Matrix x;  // The norm's input, including the branch.
  Matrix weight;
  const float* statistics;
  bool centers;
  Matrix dy;
  Matrix dsum;  // Optional. It is added to `dx`.
  Matrix dx;
  // Float32. Each row receives a partial sum of the weight's gradient. For a LayerNorm (`centers`),
  // a partial sum of the bias's gradient follows in the same row.
  Matrix parts;
};

// Divides the rows of `x` into as many groups as the float32 `sums` has rows, and sums each group
// into one row. With `adds`, it adds to `sums` rather than overwrite it.
struct ColumnSums {
  Matrix x;
  Matrix sums;
  bool adds;
};

// Computes target = x * scale, or with `adds` target += x * scale. `target` is float32, and `scale`
// may be null.
struct Accumulate {
  Matrix x;
  const float* scale;
  Matrix target;
  bool adds;
};

// Transposes a contiguous [batch, rows, columns] to [batch, columns, rows]. Either an element is 1,
// 2 or 4 bytes and `rows` and `columns` are multiples of kPackSize, or an element is a multiple of
// 16 bytes.
struct Transpose {
  const std::byte* x;
  std::byte* y;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t element_bytes;
};

// The Evoformer's attention, within each line (row or column) of a grid. It takes bfloat16, with a
// head_dim of 8, 16, 24 or 32, and works on tiles of kTile queries by kTile keys.
inline constexpr int kTile = 32;

// Aligned [batch, lines, length, heads, head_dim], in which a position's heads are contiguous.
struct Lines {
  uint16_t* data;
  int64_t sample_stride;
  int64_t line_stride;
  int64_t row_stride;
};

// The softmax statistics of one query. `max` and `log2_sum` are not combined into a log-sum-exp,
// because rounding would lose `log2_sum` in a line whose keys are all masked.
struct alignas(16) RowStatistics {
  float max;
  float log2_sum;
  float delta;  // dy . y, which backward writes.
};

struct LineAttention {
  int batch;
  int lines;
  int length;
  int padded;  // `length`, rounded up to a multiple of kTile.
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
  int groups;    // The lines are divided into this many groups, each with a partial sum of dbias.
  float* dbias;  // [batch, groups, heads, padded, padded], or null.
};

// The short causal convolution with its SiLU.
struct Convolution {
  kernels::ConvolvedRows in;
  Matrix y;
};

// It is three launches.
struct ConvolutionBackward {
  kernels::ConvolvedRows in;
  Matrix dy;
  Matrix dsums;  // Float32 working memory.
  Matrix dx;
  // Float32 [blocks * taps, channels]. It gets the weights' gradient from each `block` tokens.
  Matrix parts;
  int64_t block;
};

// The delta rule's tokens, and their float32 copy in chunks. autograd/ops/delta_chunks.h has the
// meaning of this and of the next five kernels. All their arrays are contiguous.
struct ChunkedTokens {
  Matrix tokens;  // [batch * length, heads / copies * width]
  float* chunks;  // [batch, heads, padded, width]
  int64_t length;
  int64_t padded;
  int64_t heads;
  int64_t copies;
  int width;
  float scale;
  float* factors;  // [batch, heads, padded]. Unless it is null, the rows are normalized to `scale`.
};

struct SplitChunks {
  ChunkedTokens of;
};

// SplitChunks' backward, in which `of` holds the gradients.
struct JoinChunks {
  ChunkedTokens of;
  const float* normalized;  // Forward's chunks, if there are factors.
};

struct RowDots {
  Matrix a;
  Matrix b;
  float* dots;
};

struct ChunkDecays {
  unsigned chunks;
  int rows;                // At most kernels::kDeltaChunk.
  const float* log_decay;  // [chunks, rows], as `beta` and `gamma` are.
  const float* beta;
  const float* kk;  // [chunks, rows, rows], as `d` and `inverse` are.
  float* d;
  float* gamma;
  float* inverse;  // It may be null, and then so may `kk`.
};

struct ChunkDecaysBackward {
  unsigned chunks;
  int rows;
  const float* d;
  const float* beta;
  const float* qk;
  const float* kk;
  const float* dlog_gamma;
  const float* dlog_delta;
  float* dqk;
  float* dkk;
  float* dbeta;
  float* dlog_decay;
};

// Carries the delta rule's state through the chunks of each of `scans` heads. For each chunk:
//
//   updates += readers state;   states = state;   state = decay state + writers^T updates
//
// The state's gradient follows the same rule. For it the chunks go in reverse, and what `states`
// held before is added to the new state. All arrays are contiguous.
inline constexpr int kMaxScannedKey = 256;

struct DeltaScan {
  int scans;
  int chunks;
  int rows;  // Of a chunk, at most kernels::kDeltaChunk.
  int key_dim;
  int value_dim;
  bool is_backward;
  const float* readers;  // [scans, chunks, rows, key_dim], as `writers` is.
  const float* writers;
  const float* decays;  // [scans, chunks]
  float* updates;       // [scans, chunks, rows, value_dim]
  float* states;        // [scans, chunks, key_dim, value_dim]
  float* state;         // [scans, key_dim, value_dim]
};

// Raises `*largest` to the largest magnitude in `x`. NaN counts as above all numbers.
struct Amax {
  Matrix x;
  float* largest;
};

// Turns `count` maximum magnitudes into power-of-two scales, as fp8::Scales does. The scales are
// written `stride` elements apart.
struct Fp8Scales {
  const float* largest;
  int count;
  bool is_e5m2;
  float* scales;
  int64_t stride;
};

// Divides `x` by `*scale`, a power of two, and rounds to fp8 in the contiguous `values`. Unless
// `transposed` is null it also writes the transpose, and then `x` and its transpose must be
// aligned.
struct Quantize {
  Matrix x;
  const float* scale;
  bool is_e5m2;
  uint8_t* values;
  uint8_t* transposed;
};

// Routing for a mixture of experts: the router's softmax, each token's top k experts, and their
// probabilities normalized to sum to 1 (the gates).
inline constexpr int kMaxTopK = 32;

struct Routing {
  int64_t tokens;
  int experts;
  int top_k;
  float* probabilities;  // [tokens, experts]
  int64_t* choices;      // [tokens, top_k], as is `gates`.
  float* gates;
};

struct Route {
  const float* logits;
  bool has_choices;  // If true, `routing.choices` is an input rather than an output.
  Routing routing;
};

struct RouteBackward {
  Routing routing;
  const float* dprobabilities;
  const float* dgates;
  float* dlogits;
};

// Maps tokens to the rows that hold their copies: token t corresponds to rows places[t, 0] to
// places[t, copies - 1]. `weights` is [tokens, copies], or null for weights of 1.
struct Copies {
  Matrix tokens;
  Matrix rows;
  const int64_t* places;
  const float* weights;
  int copies;
};

// Sets each token to the weighted sum of its rows. A place outside `rows` counts as a row of zeros.
struct GatherRows {
  Copies of;
};

// Sets each row to its token times its weight. Unless `dots` [tokens, copies] is null, it also
// writes the dot product of each token with each of its rows in `others`.
struct ScatterRows {
  Copies of;
  Matrix others;
  float* dots;
};

// Adds row order[i] of `dy` to row sorted_ids[i] of the float32 `dtable`. Ids outside the table are
// skipped.
struct EmbeddingBackward {
  Matrix dy;
  const int64_t* sorted_ids;
  const int64_t* order;
  Matrix dtable;
};

// An AdamW step on up to kMaxTensors tensors. `gradient_scale` and `skip` depend on the gradient
// norm, so they are read from device memory and the host need not wait for them.
struct AdamW {
  // A kernel's arguments are limited to 4 KiB.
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

// Muon's kernels. Each matrix is one row. `direction` is in float32 or bfloat16, `rounded` is in
// bfloat16 or has no data, and the others are in float32.
struct Momentum {
  Matrix gradient;
  Matrix momentum;
  Matrix direction;
  float rate;
  bool nesterov;
  const double* gradient_scale;
  const bool* skip;
};

struct Descent {
  Matrix direction;
  Matrix weight;
  Matrix rounded;
  float shrink;
  float step_size;
  const bool* skip;
};

using Kernel =
    std::variant<Accumulate, AdamW, Amax, ChunkDecays, ChunkDecaysBackward, ColumnSums, Convolution,
                 ConvolutionBackward, CrossEntropy, DeltaScan, Descent, Draw, EmbeddingBackward,
                 Fp8Scales, Gate, GateBackward, GatherRows, JoinChunks, LineAttention,
                 LineAttentionBackward, Momentum, Norm, NormBackward, NormRope, NormRopeBackward,
                 Quantize, Rope, Route, RouteBackward, RowDots, ScatterRows, SoftmaxStatistics,
                 SoftmaxStatisticsBackward, SplitChunks, Transpose>;

}  // namespace tessera::gpu
// NOLINTEND(modernize-avoid-c-arrays)

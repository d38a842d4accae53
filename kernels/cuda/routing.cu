// The parts of a mixture of experts other than its matmuls: top-k routing, dispatching tokens to
// their experts, and combining the results. One warp handles a token, so no sum crosses warps.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

constexpr int kTokensPerBlock = kThreads / kWarpSize;

__device__ int64_t OwnToken() { return ThreadNumber() / kWarpSize; }
__device__ int Lane() { return threadIdx.x % kWarpSize; }

// Experts are ordered by their logits, and a tie goes to the lower index.
struct Candidate {
  __device__ bool Beats(Candidate other) const {
    return logit > other.logit || (logit == other.logit && expert < other.expert);
  }

  float logit;
  int expert;
};

// Returns the token's j-th best expert in lane j. Even with NaN logits, it returns a valid expert.
__device__ int TopChoice(const float* logits, int experts, int top_k) {
  Candidate last{INFINITY, -1};
  int own = 0;
  for (int j = 0; j < top_k; ++j) {
    Candidate best{-INFINITY, experts};
    for (int e = Lane(); e < experts; e += kWarpSize) {
      if (const Candidate next{logits[e], e}; last.Beats(next) && next.Beats(best)) best = next;
    }
    for (int step = 1; step < kWarpSize; step *= 2) {
      const Candidate other{__shfl_xor_sync(~0U, best.logit, step),
                            __shfl_xor_sync(~0U, best.expert, step)};
      if (other.Beats(best)) best = other;
    }
    if (Lane() == j) own = best.expert < experts ? best.expert : j;
    last = best;
  }
  return own;
}

__global__ void RouteKernel(Route k) {
  const Routing& r = k.routing;
  const int64_t token = OwnToken();
  if (token >= r.tokens) return;
  const float* const logits = k.logits + token * r.experts;
  float most = -INFINITY;
  for (int e = Lane(); e < r.experts; e += kWarpSize) most = fmaxf(most, logits[e]);
  most = WarpMax(most);
  float sum = 0;
  for (int e = Lane(); e < r.experts; e += kWarpSize) sum += expf(logits[e] - most);
  sum = WarpSum(sum);
  for (int e = Lane(); e < r.experts; e += kWarpSize) {
    r.probabilities[token * r.experts + e] = expf(logits[e] - most) / sum;
  }

  const bool chooses = Lane() < r.top_k;
  const int64_t slot = token * r.top_k + Lane();
  const int64_t given = k.has_choices && chooses ? r.choices[slot] : 0;
  const int64_t choice = k.has_choices ? given : TopChoice(logits, r.experts, r.top_k);
  const float weight = chooses ? expf(logits[choice] - most) / sum : 0;
  const float total = WarpSum(weight);
  if (!chooses) return;
  r.choices[slot] = choice;
  r.gates[slot] = weight / total;
}

// The gates are a softmax of their own, over the chosen logits.
__global__ void RouteBackwardKernel(RouteBackward k) {
  const Routing& r = k.routing;
  const int64_t token = OwnToken();
  if (token >= r.tokens) return;
  const int64_t first = token * r.experts;
  const int64_t slots = token * r.top_k;
  float mean = 0;
  for (int e = Lane(); e < r.experts; e += kWarpSize) {
    mean += r.probabilities[first + e] * k.dprobabilities[first + e];
  }
  mean = WarpSum(mean);
  const float gate_mean =
      WarpSum(Lane() < r.top_k ? r.gates[slots + Lane()] * k.dgates[slots + Lane()] : 0);
  for (int e = Lane(); e < r.experts; e += kWarpSize) {
    float sum = r.probabilities[first + e] * (k.dprobabilities[first + e] - mean);
    for (int64_t slot = slots; slot < slots + r.top_k; ++slot) {
      if (r.choices[slot] == e) sum += r.gates[slot] * (k.dgates[slot] - gate_mean);
    }
    k.dlogits[first + e] = sum;
  }
}

// In this kernel, each thread handles one pack of a token.
template <typename P>
__global__ void GatherRowsKernel(Copies k) {
  const Place at = P::Own(k.tokens.columns);
  if (at.row >= k.tokens.rows) return;
  P sum = {};
#pragma unroll 4
  for (int64_t slot = at.row * k.copies; slot < (at.row + 1) * k.copies; ++slot) {
    const int64_t place = k.places[slot];
    const P row = place >= 0 && place < k.rows.rows ? P::Load(k.rows, {place, at.column}) : P{};
    const float weight = k.weights != nullptr ? k.weights[slot] : 1;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) sum[i] += row[i] * weight;
  }
  sum.Store(k.tokens, at);
}

// In this kernel, each warp handles one copy of a token. The warps of the other copies find the
// token in the cache.
template <typename P>
__global__ void ScatterRowsKernel(ScatterRows k) {
  const int64_t slot = OwnToken();
  const int64_t token = PlaceOf(slot, k.of.copies).row;
  if (token >= k.of.tokens.rows) return;
  const int64_t place = k.of.places[slot];
  const float weight = k.of.weights != nullptr ? k.of.weights[slot] : 1;
  float dot = 0;
#pragma unroll 2
  for (int64_t column = Lane() * P::kSize; column < k.of.tokens.columns;
       column += kWarpSize * P::kSize) {
    P x = P::Load(k.of.tokens, {token, column});
    const P other = k.dots != nullptr ? P::Load(k.others, {place, column}) : P{};
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      dot += x[i] * other[i];
      x[i] *= weight;
    }
    x.Store(k.of.rows, {place, column});
  }
  if (k.dots == nullptr) return;
  dot = WarpSum(dot);
  if (Lane() == 0) k.dots[slot] = dot;
}

}  // namespace

void Start(const Route& k, Stream stream) {
  Run(RouteKernel, Blocks(k.routing.tokens, kTokensPerBlock), kThreads, stream, k);
}

void Start(const RouteBackward& k, Stream stream) {
  Run(RouteBackwardKernel, Blocks(k.routing.tokens, kTokensPerBlock), kThreads, stream, k);
}

void Start(const GatherRows& k, Stream stream) {
  const Matrix& tokens = k.of.tokens;
  WithPack({tokens, k.of.rows}, tokens.columns, [&]<typename P>(P) {
    Run(GatherRowsKernel<P>, Blocks(tokens.rows * tokens.columns / P::kSize), kThreads, stream,
        k.of);
  });
}

void Start(const ScatterRows& k, Stream stream) {
  const Matrix& tokens = k.of.tokens;
  WithPack({tokens, k.of.rows, k.others}, tokens.columns, [&]<typename P>(P) {
    Run(ScatterRowsKernel<P>, Blocks(tokens.rows * k.of.copies, kTokensPerBlock), kThreads, stream,
        k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET

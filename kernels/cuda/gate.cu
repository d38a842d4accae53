// Gated activations and sigmoid gates, in one pass forward and one backward. A gate that feeds a
// matmul batched over channels writes its result transposed, which saves a pass.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

using kernels::Gating;

// The terms of the formula in kernels/gating.h, for one element.
struct GateTerms {
  __device__ GateTerms(Gating gating, float gate, float values)
      : g(gate), z(gate), g_dz(gate), v(values) {
    constexpr float kLinear = kernels::kGeluLinear;
    constexpr float kCubic = kernels::kGeluCubic;
    constexpr float kLimit = kernels::kClampLimit;
    if (gating == Gating::kGeluTanh) {
      z = g * (g * g * kCubic + kLinear);
      g_dz = g * (g * g * (3 * kCubic) + kLinear);
    } else if (gating == Gating::kClampedSilu) {
      clamps_gate = g > kLimit;
      clamps_values = fabsf(v) > kLimit;
      if (clamps_gate) g = kLimit;
      z = g_dz = g * static_cast<float>(kernels::kClampedSlope);
      v = (clamps_values ? copysignf(kLimit, v) : v) + 1;
    }
  }

  float g;
  float z;
  float g_dz;  // g times the derivative of z.
  float v;
  bool clamps_gate = false;
  bool clamps_values = false;
};

template <typename P>
__device__ P Gated(const GatedRows& in, Place at) {
  const float scale = in.scales != nullptr ? in.scales[at.row] : 1;
  const P gate = P::Load(in.gate, at);
  P y = P::Load(in.values, at);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const GateTerms terms(in.gating, gate[i], y[i]);
    const float open = Sigmoids(terms.z).x * scale;
    y[i] = terms.v * (in.gating == Gating::kSigmoid ? open : terms.g * open);
  }
  return y;
}

template <typename P>
__device__ void StoreGateGradients(const GateBackward& k, const P& dy, Place at) {
  const float scale = k.in.scales != nullptr ? k.in.scales[at.row] : 1;
  const bool is_plain = k.in.gating == Gating::kSigmoid;
  const P gate = P::Load(k.in.gate, at);
  const P values = P::Load(k.in.values, at);
  P dgate;
  P dvalues;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const GateTerms terms(k.in.gating, gate[i], values[i]);
    const auto [sigmoid, shut] = Sigmoids(terms.z);
    const float common = dy[i] * sigmoid * scale;
    dgate[i] = common * terms.v * (is_plain ? shut : terms.g_dz * shut + 1);
    dvalues[i] = is_plain ? common : common * terms.g;
    if (terms.clamps_gate) dgate[i] = 0;
    if (terms.clamps_values) dvalues[i] = 0;
  }
  dgate.Store(k.dgate, at);
  dvalues.Store(k.dvalues, at);
}

template <typename P>
__global__ void GateKernel(Gate k) {
  const Place at = P::Own(k.y.columns);
  if (at.row < k.y.rows) Gated<P>(k.in, at).Store(k.y, at);
}

template <typename P>
__global__ void GateBackwardKernel(GateBackward k) {
  const Place at = P::Own(k.dy.columns);
  if (at.row < k.dy.rows) StoreGateGradients(k, P::Load(k.dy, at), at);
}

// In the next two kernels, `k.y` and `k.dy` are transposed relative to the other matrices.
template <typename P>
__global__ void TransposingGateKernel(Gate k) {
  const Square square(k.y.columns, k.y.rows, blockIdx.x);
  P packs[Square::kPacks] = {};
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    if (square.Has(p)) packs[p] = Gated<P>(k.in, square.Own(p));
  }
  Square::Transpose(packs);
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    if (square.Transposed().Has(p)) packs[p].Store(k.y, square.Transposed().Own(p));
  }
}

template <typename P>
__global__ void TransposingGateBackwardKernel(GateBackward k) {
  const Square square(k.dy.columns, k.dy.rows, blockIdx.x);
  P packs[Square::kPacks] = {};
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    if (square.Transposed().Has(p)) packs[p] = P::Load(k.dy, square.Transposed().Own(p));
  }
  Square::Transpose(packs);
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    if (square.Has(p)) StoreGateGradients(k, packs[p], square.Own(p));
  }
}

}  // namespace

void Start(const Gate& k, Stream stream) {
  if (k.y.column_stride != 1) {
    return WithWholePack(k.y, [&]<typename P>(P) {
      Run(TransposingGateKernel<P>, Square::CountIn(k.y.rows, k.y.columns), kThreads, stream,
          Gate{k.in, k.y.Transposed()});
    });
  }
  WithPack({k.in.gate, k.in.values, k.y}, k.y.columns, [&]<typename P>(P) {
    Run(GateKernel<P>, Blocks(k.y.rows * k.y.columns / P::kSize), kThreads, stream, k);
  });
}

void Start(const GateBackward& k, Stream stream) {
  if (k.dy.column_stride != 1) {
    return WithWholePack(k.dy, [&]<typename P>(P) {
      Run(TransposingGateBackwardKernel<P>, Square::CountIn(k.dy.rows, k.dy.columns), kThreads,
          stream, GateBackward{k.in, k.dy.Transposed(), k.dgate, k.dvalues});
    });
  }
  WithPack({k.in.gate, k.in.values, k.dy, k.dgate, k.dvalues}, k.dy.columns, [&]<typename P>(P) {
    Run(GateBackwardKernel<P>, Blocks(k.dy.rows * k.dy.columns / P::kSize), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET

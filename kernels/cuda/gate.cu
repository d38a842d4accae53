// SwiGLU and sigmoid gates, in one pass forward and one backward. A gate that feeds a matmul
// batched over channels writes its result transposed, which saves a pass.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// Returns sigmoid(x) and 1 - sigmoid(x). A subtraction would lose the precision of the smaller.
__device__ float2 Sigmoids(float x) {
  const float ratio = Exp(-fabsf(x));
  const float larger = __fdividef(1, 1 + ratio);
  return x < 0 ? float2{ratio * larger, larger} : float2{larger, ratio * larger};
}

template <typename P>
__device__ P Gated(const GatedRows& in, Place at) {
  const float scale = in.scales != nullptr ? in.scales[at.row] : 1;
  const P gate = P::Load(in.gate, at);
  P y = P::Load(in.values, at);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const float open = Sigmoids(gate[i]).x * scale;
    y[i] *= in.is_swiglu ? gate[i] * open : open;
  }
  return y;
}

template <typename P>
__device__ void StoreGateGradients(const GateBackward& k, const P& dy, Place at) {
  const float scale = k.in.scales != nullptr ? k.in.scales[at.row] : 1;
  const P gate = P::Load(k.in.gate, at);
  const P values = P::Load(k.in.values, at);
  P dgate;
  P dvalues;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const auto [sigmoid, shut] = Sigmoids(gate[i]);
    const float common = dy[i] * sigmoid * scale;
    dgate[i] = common * values[i] * (k.in.is_swiglu ? gate[i] * shut + 1 : shut);
    dvalues[i] = k.in.is_swiglu ? common * gate[i] : common;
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

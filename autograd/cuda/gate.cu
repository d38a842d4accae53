#include "autograd/cuda/pack.h"
#include "autograd/cuda/start.h"

namespace tessera::gpu {
namespace {

__device__ float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

template <typename P>
__global__ void GateKernel(Gate k) {
  const Place at = P::Own(k.y.columns);
  if (at.row >= k.y.rows) return;
  const float scale = k.in.scales ? k.in.scales[at.row] : 1;
  P gate = P::Load(k.in.gate, at);
  P y = P::Load(k.in.values, at);
  for (int i = 0; i < P::kSize; ++i) {
    const float open = Sigmoid(gate[i]) * scale;
    y[i] *= k.in.is_swiglu ? gate[i] * open : open;
  }
  y.Store(k.y, at);
}

template <typename P>
__global__ void GateBackwardKernel(GateBackward k) {
  const Place at = P::Own(k.dy.columns);
  if (at.row >= k.dy.rows) return;
  const float scale = k.in.scales ? k.in.scales[at.row] : 1;
  P gate = P::Load(k.in.gate, at);
  P values = P::Load(k.in.values, at);
  P dy = P::Load(k.dy, at);
  P dgate;
  P dvalues;
  for (int i = 0; i < P::kSize; ++i) {
    const float sigmoid = Sigmoid(gate[i]);
    const float shut = 1 - sigmoid;
    const float common = dy[i] * sigmoid * scale;
    dgate[i] = common * values[i] * (k.in.is_swiglu ? gate[i] * shut + 1 : shut);
    dvalues[i] = k.in.is_swiglu ? common * gate[i] : common;
  }
  dgate.Store(k.dgate, at);
  dvalues.Store(k.dvalues, at);
}

}  // namespace

void Start(const Gate& k, cudaStream_t stream) {
  WithPack({k.in.gate, k.in.values, k.y}, k.y.columns, [&]<typename P>(P) {
    Run(GateKernel<P>, k.y.rows * k.y.columns / P::kSize, stream, k);
  });
}

void Start(const GateBackward& k, cudaStream_t stream) {
  WithPack({k.in.gate, k.in.values, k.dy, k.dgate, k.dvalues}, k.dy.columns, [&]<typename P>(P) {
    Run(GateBackwardKernel<P>, k.dy.rows * k.dy.columns / P::kSize, stream, k);
  });
}

}  // namespace tessera::gpu

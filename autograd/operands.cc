#include "autograd/operands.h"

#include "autograd/fp8.h"
#include "autograd/replay.h"

namespace tessera {

Operands Operands::Of(const ScaledMatmul& by, const at::Tensor& x, const Tensors& weights) {
  const auto scales = [&] { return by.Scales(Joined({x}, weights), fp8::kValues); };
  return {by.is_fp8() ? Replay::Costly(scales, Replay::Kind::kFp8Scale) : at::Tensor(), weights};
}

Tensors Operands::Save(const at::Tensor& packed_input) const {
  return Joined({packed_input, scales_}, weights_);
}

std::pair<ScaledTensor, Operands> Operands::Restore(const Tensors& saved) {
  return {ScaledMatmul::Packed(saved[0], saved[1], 0, fp8::kValues),
          Operands(saved[1], {saved.begin() + 2, saved.end()}, /*is_backward=*/true)};
}

ScaledTensor Operands::PackInput(const at::Tensor& x) const {
  return ScaledMatmul::Pack(x, scales_, 0, fp8::kValues);
}

ScaledTensor Operands::ReadyWeight(const ScaledMatmul& by, size_t index) const {
  return by.Ready(is_backward_
                      ? by.PackForBackward(weights_[index], scales_, index + 1, fp8::kValues)
                      : ScaledMatmul::Pack(weights_[index], scales_, index + 1, fp8::kValues));
}

std::vector<ScaledTensor> Operands::ReadyWeights(const ScaledMatmul& by) const {
  std::vector<ScaledTensor> ready;
  ready.reserve(weights_.size());
  for (size_t i = 0; i < weights_.size(); ++i) ready.push_back(ReadyWeight(by, i));
  return ready;
}

}  // namespace tessera

#include "autograd/operands.h"

#include "autograd/fp8.h"
#include "autograd/replay.h"

namespace tessera {

Operands Operands::Of(const Multiplier& by, const at::Tensor& x, const Tensors& weights) {
  const auto scales = [&] { return by.Scales(Joined({x}, weights), fp8::kValues); };
  return {by.is_fp8() ? Replay::Costly(scales, Replay::Kind::kFp8Scale) : at::Tensor(), weights};
}

Tensors Operands::Save(const at::Tensor& packed_input) const {
  return Joined({packed_input, scales_}, weights_);
}

std::pair<Factor, Operands> Operands::Restore(const Tensors& saved) {
  return {Multiplier::Packed(saved[0], saved[1], 0, fp8::kValues),
          Operands(saved[1], {saved.begin() + 2, saved.end()}, /*is_backward=*/true)};
}

Factor Operands::PackInput(const at::Tensor& x) const {
  return Multiplier::Pack(x, scales_, 0, fp8::kValues);
}

Factor Operands::ReadyWeight(const Multiplier& by, size_t index) const {
  return by.Ready(is_backward_
                      ? by.PackForBackward(weights_[index], scales_, index + 1, fp8::kValues)
                      : Multiplier::Pack(weights_[index], scales_, index + 1, fp8::kValues));
}

std::vector<Factor> Operands::ReadyWeights(const Multiplier& by) const {
  std::vector<Factor> ready;
  ready.reserve(weights_.size());
  for (size_t i = 0; i < weights_.size(); ++i) ready.push_back(ReadyWeight(by, i));
  return ready;
}

}  // namespace tessera

// Muon, as in torch.optim.Muon: momentum, and then a step along that momentum's orthogonalized
// form. The momentum is sharded like the weights. Only the orthogonalization sees whole matrices.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "autograd/ops/forms.h"
#include "autograd/ops/update.h"
#include "trainer/optimizer/optimizer.h"

namespace tessera {

// Moves the singular values of each of `matrices` [count, rows, columns] to about 1, by a quintic
// Newton-Schulz iteration in the matrices' dtype.
at::Tensor Orthogonalize(const at::Tensor& matrices, int64_t steps, Kernels kernels);

struct MuonOptions {
  double momentum = 0.95;
  bool nesterov = true;
  int64_t newton_schulz_steps = 5;
  bool matches_adamw = true;  // Whether a step has about the size of AdamW's, whatever the shape.
  // How and where the matrices travel and are orthogonalized.
  at::ScalarType dtype = at::kFloat;
  at::Device device = at::kCPU;
  Kernels kernels = Kernels::kFast;
};

class Muon : public Optimizer {
 public:
  explicit Muon(const MuonOptions& options) : options_(options) {}

  std::vector<std::string> StateNames() const override { return {"momentum_buffer"}; }
  void Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) override;
  bool is_fused() const override { return true; }
  bool is_elementwise() const override { return false; }

 private:
  at::Tensor UpdateMomentum(const ops::MuonStep& step, int64_t number,
                            const ParameterUpdate& update) const;
  double ScaleFor(const std::vector<int64_t>& shape) const;

  MuonOptions options_;
};

}  // namespace tessera

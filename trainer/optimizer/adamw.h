// AdamW as one fused pass, which also clips and refreshes the weights' copy in the compute dtype.
#pragma once

#include <string>
#include <vector>

#include "autograd/ops/forms.h"
#include "trainer/optimizer/optimizer.h"

namespace tessera {

struct AdamWOptions {
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  Kernels kernels = Kernels::kFast;
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const AdamWOptions& options) : options_(options) {}

  std::vector<std::string> StateNames() const override { return {"exp_avg", "exp_avg_sq"}; }
  void Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) override;
  bool is_fused() const override { return true; }

 private:
  AdamWOptions options_;
};

}  // namespace tessera

// The initial weights of AlphaFold2's paper, from section 1.11.4 of its supplement.
#pragma once

#include <torch/nn/module.h>

namespace tessera {

// Sets how each linear layer of `model`, which has OpenFold's names, is initialized. Without
// `zero_init`, the weights that would start at 0 start like any others.
void UsePapersInitialization(const torch::nn::Module& model, bool zero_init);

}  // namespace tessera

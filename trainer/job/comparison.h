// Compares the whole tensors of two jobs, parameter by parameter.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "trainer/data_parallel/engine.h"

namespace tessera {

using WholeTensors = std::map<std::string, at::Tensor>;

// A collective. Ranks that do not `keep` the result get nothing.
WholeTensors CollectWhole(const DataParallelEngine& engine, DataParallelEngine::Quantity quantity,
                          bool keep = true);

// By name, the 2-norm of the difference over that of the reference. It is infinite for a tensor
// that only one side has, that differs in shape, or that is not finite. A reference that is next to
// nothing is all rounding, so each counts as at least a thousandth of the mean of their norms.
std::map<std::string, double> RelativeDifferences(const WholeTensors& actual,
                                                  const WholeTensors& reference);

}  // namespace tessera

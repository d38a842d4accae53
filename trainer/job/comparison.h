// Compares the unsharded weights or gradients of two jobs, parameter by parameter.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "trainer/data_parallel/engine.h"

namespace tessera {

using WholeTensors = std::map<std::string, at::Tensor>;

// Gathers every parameter's unsharded weights or gradients to the CPU. A collective. Ranks that
// pass `keep` as false get an empty map.
WholeTensors CollectWhole(const DataParallelEngine& engine, DataParallelEngine::Quantity quantity,
                          bool keep = true);

// Returns norm(actual - reference) / norm(reference) for each name. It is infinite for a tensor
// that only one side has, that differs in shape, or that is not finite. A reference near zero is
// all rounding noise, so the divisor is at least a thousandth of the references' mean norm.
std::map<std::string, double> RelativeDifferences(const WholeTensors& actual,
                                                  const WholeTensors& reference);

}  // namespace tessera

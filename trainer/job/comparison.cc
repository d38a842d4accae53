#include "trainer/job/comparison.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "parallel/agree.h"

namespace tessera {
namespace {

double Norm(const at::Tensor& x) { return x.to(at::kDouble).norm().item<double>(); }

}  // namespace

WholeTensors CollectWhole(const DataParallelEngine& engine, DataParallelEngine::Quantity quantity,
                          bool keep) {
  const Group& pipeline = engine.groups().pipeline;
  const at::Tensor keepers = at::tensor(keep ? 1 : 0);
  pipeline.AllReduce(keepers);
  const bool collects = keepers.item<int>() > 0;
  WholeTensors wholes;
  engine.VisitWhole(quantity, [&](const Parameter& parameter, const at::Tensor& whole) {
    if (collects) wholes[parameter.name] = whole.cpu();
  });
  wholes = MergeTensors(pipeline, std::move(wholes));
  return keep ? wholes : WholeTensors();
}

std::map<std::string, double> RelativeDifferences(const WholeTensors& actual,
                                                  const WholeTensors& reference) {
  constexpr double kFloor = 1e-3;
  constexpr double kInfinite = std::numeric_limits<double>::infinity();
  double least = std::numeric_limits<double>::min();
  std::map<std::string, double> differences;
  for (const auto& [name, expected] : reference) {
    least += kFloor * Norm(expected) / static_cast<double>(reference.size());
    differences[name] = kInfinite;
  }
  for (const auto& [name, tensor] : actual) {
    differences[name] = kInfinite;
    const auto expected = reference.find(name);
    if (expected == reference.end() || expected->second.sizes() != tensor.sizes()) continue;
    const double difference =
        Norm(tensor.to(at::kDouble) - expected->second) / std::max(Norm(expected->second), least);
    if (!std::isnan(difference)) differences[name] = difference;
  }
  return differences;
}

}  // namespace tessera

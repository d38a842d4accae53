#include "autograd/ops/simulation.h"

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

thread_local Simulation* current = nullptr;

}  // namespace

Simulation::Simulation(int capability)
    : capability_(capability), outer_(std::exchange(current, this)) {}

Simulation::~Simulation() { current = outer_; }

Simulation* Simulation::Current() { return current; }

at::DeviceType Simulation::TypeOf(at::Device device) {
  if (!device.is_meta() || current == nullptr) return device.type();
  return current->capability_ > 0 ? at::kCUDA : at::kCPU;
}

bool Simulation::Skips(std::initializer_list<at::Tensor> touched, Cost cost) {
  if (!Has(*touched.begin())) return false;
  for (const at::Tensor& x : touched) cost.bytes += BytesOf(x);
  cost.dtype = touched.begin()->scalar_type();
  current->Spend(cost);
  return true;
}

void Simulation::Mark(const at::Tensor& x, Use use) {
  if (Has(x)) current->Label(x.storage(), use);
}

double Simulation::BytesOf(const at::Tensor& x) {
  return x.defined() ? static_cast<double>(std::min(x.nbytes(), x.storage().nbytes())) : 0;
}

}  // namespace tessera

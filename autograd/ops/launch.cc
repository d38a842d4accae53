#include "autograd/ops/launch.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <utility>
#include <variant>

#include "autograd/ops/gpu.h"
#include "autograd/ops/simulation.h"

namespace tessera {
namespace {

thread_local Simulation* current_simulation = nullptr;

}  // namespace

Simulation::Simulation(int capability)
    : capability_(capability), outer_(std::exchange(current_simulation, this)) {}

Simulation::~Simulation() { current_simulation = outer_; }

Simulation* Simulation::Current() { return current_simulation; }

namespace ops {

int CapabilityOf(at::Device device) {
  if (device.is_meta()) return current_simulation ? current_simulation->capability() : 0;
  const Gpu* const gpu = Gpu::Of(device);
  return gpu != nullptr ? gpu->Capability(device) : 0;
}

bool IsCpu(at::Device device) {
  return device.is_cpu() || (device.is_meta() && current_simulation != nullptr &&
                             current_simulation->capability() == 0);
}

std::string_view NameOf(const gpu::Kernel& kernel) {
  const std::string_view whole =
      std::visit([]<typename T>(const T&) { return c10::demangle_type<T>(); }, kernel);
  return whole.substr(whole.rfind(':') + 1);
}

void Launch(const gpu::Kernel& kernel, Touched touched, Cost cost) {
  if (IsSimulated(*touched.begin())) cost.name = NameOf(kernel);
  CheckDevices(touched);
  const at::Device device = touched.begin()->device();
  Launch(touched, cost, [&] { Gpu::Of(device)->Launch(kernel, device); });
}

bool Charge(Touched touched, Cost cost) {
  if (!IsSimulated(*touched.begin())) return false;
  for (const at::Tensor& x : touched) cost.bytes += BytesOf(x);
  cost.dtype = touched.begin()->scalar_type();
  current_simulation->Spend(cost);
  return true;
}

double BytesOf(const at::Tensor& x) {
  return x.defined() ? static_cast<double>(std::min(x.nbytes(), x.storage().nbytes())) : 0;
}

void TagMemory(const at::Tensor& x, MemoryUse use) {
  if (IsSimulated(x)) current_simulation->Label(x.storage(), use);
}

bool IsSimulated(const at::Tensor& x) { return x.is_meta() && current_simulation != nullptr; }

void NoteAssumption(const char* sentence) {
  if (current_simulation != nullptr) current_simulation->Assume(sentence);
}

}  // namespace ops
}  // namespace tessera

// A simulated device: a clock, and a ledger of the memory that meta tensors would take.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "autograd/ops/simulation.h"
#include "trainer/planner/aten_rules.h"
#include "trainer/planner/hardware.h"

namespace tessera {

// Bytes by MemoryUse.
struct Memory {
  int64_t& Of(MemoryUse use) { return bytes.at(static_cast<size_t>(use)); }
  int64_t Of(MemoryUse use) const { return bytes.at(static_cast<size_t>(use)); }
  static constexpr std::array kNames = {"weights", "gradients", "optimizer", "activations",
                                        "buffers"};

  int64_t total() const { return std::reduce(bytes.begin(), bytes.end()); }
  Memory operator+(Memory other) const {
    for (size_t use = 0; use < bytes.size(); ++use) other.bytes[use] += bytes[use];
    return other;
  }

  std::array<int64_t, kNames.size()> bytes{};
};

// Counts kernel launches. A pass is a launch that is neither a matmul nor attention.
struct Launches {
  int64_t all = 0;
  int64_t passes = 0;
  double pass_bytes = 0;
};

// Simulates the device of the thread that constructs it. The first instance permanently replaces
// the process's allocator for meta tensors.
class SimulatedDevice final : public Simulation {
 public:
  struct Ledger;

  // An allocation or, if `bytes` is negative, a free.
  struct Change {
    double time;
    int64_t bytes;
    MemoryUse use;
  };

  // Once more than `limit` bytes are in use, the next operation throws std::bad_alloc.
  SimulatedDevice(const Hardware& hardware, std::optional<int64_t> limit);

  const std::shared_ptr<double>& clock() const { return clock_; }
  bool is_full() const { return is_full_; }
  Launches TakeLaunches() { return std::exchange(launches_, {}); }  // Since the last call.
  std::vector<Change> Changes() const;
  const std::set<std::string>& assumptions() const { return assumptions_; }

  void Spend(const Cost& cost) override;
  void Assume(const std::string& sentence) override { assumptions_.insert(sentence); }

 private:
  class Allocator;

  void Label(const at::Storage& storage, MemoryUse use) override;

  const Hardware& hardware_;
  std::optional<int64_t> limit_;
  bool is_full_ = false;
  Launches launches_;
  std::shared_ptr<double> clock_ = std::make_shared<double>();
  std::shared_ptr<Ledger> ledger_;  // Tensors may outlive the device.
  std::set<std::string> assumptions_;
  AtenRules rules_;
};

}  // namespace tessera

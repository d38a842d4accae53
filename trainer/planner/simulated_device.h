// A simulated device: a clock, and a ledger of the memory that meta tensors would take.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "autograd/ops/simulation.h"
#include "parallel/backends/simulated.h"
#include "trainer/planner/aten_rules.h"
#include "trainer/planner/hardware.h"

namespace tessera {

// Bytes by MemoryUse.
struct Memory {
  int64_t& Of(MemoryUse use) {
    return use == MemoryUse::kHost ? on_host : bytes.at(static_cast<size_t>(use));
  }
  int64_t Of(MemoryUse use) const { return Memory(*this).Of(use); }
  static constexpr std::array kNames = {"weights", "gradients", "optimizer", "activations",
                                        "buffers"};

  int64_t total() const { return std::reduce(bytes.begin(), bytes.end()); }
  Memory operator+(Memory other) const {
    for (size_t use = 0; use < bytes.size(); ++use) other.bytes[use] += bytes[use];
    other.on_host += on_host;
    return other;
  }

  std::array<int64_t, kNames.size()> bytes{};
  int64_t on_host = 0;  // What is offloaded, which is no part of the total.
};

// The seconds of a device's work, by kind.
struct TimeSpent {
  enum Kind : uint8_t { kMatmuls, kAttention, kPasses, kOffload };
  static constexpr std::array kNames = {"matmuls", "attention", "passes over memory", "offload"};

  std::array<double, kNames.size()> seconds{};
};

// Counts kernel launches. A pass is a launch that is neither a matmul nor attention.
struct Launches {
  struct Passes {
    int64_t count = 0;
    double bytes = 0;
  };

  Passes AllPasses() const {
    Passes sum;
    for (const auto& [name, own] : by_kernel) sum = {sum.count + own.count, sum.bytes + own.bytes};
    return sum;
  }

  int64_t all = 0;
  std::map<std::string_view, Passes> by_kernel;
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

  struct Stretch {
    double begin;
    double seconds;
    TimeSpent::Kind kind;
  };

  struct Options {
    // Once more than this many bytes are in use, the next operation throws std::bad_alloc.
    std::optional<int64_t> memory_limit;
    int ranks = 1;  // This device is the slowest of so many.
    double expert_spread = 0;
  };

  SimulatedDevice(const Hardware& hardware, const Options& options);

  const std::shared_ptr<SimulatedClock>& clock() const { return clock_; }
  bool is_full() const { return is_full_; }
  Launches TakeLaunches() { return std::exchange(launches_, {}); }  // Since the last call.
  std::vector<Change> Changes() const;
  const std::vector<Stretch>& stretches() const { return stretches_; }
  const std::set<std::string>& assumptions() const { return assumptions_; }

  void Spend(const Cost& cost) override;
  void Assume(const std::string& sentence) override { assumptions_.insert(sentence); }
  double CopyAside(double bytes, bool to_host, const std::function<void()>& run) override;
  void WaitUntil(double time) override;
  double expert_spread() const override { return options_.expert_spread; }

 private:
  class Allocator;

  void Label(const at::Storage& storage, MemoryUse use) override;

  void Advance(double seconds, TimeSpent::Kind kind);
  bool IsOnHost() const;

  const Hardware& hardware_;
  Options options_;
  bool is_aside_ = false;
  std::array<double, 2> copies_until_{};  // To the device, and to the host.
  std::vector<Stretch> stretches_;
  bool is_full_ = false;
  Launches launches_;
  std::shared_ptr<SimulatedClock> clock_ = std::make_shared<SimulatedClock>();
  std::shared_ptr<Ledger> ledger_;  // Tensors may outlive the device.
  std::set<std::string> assumptions_;
  AtenRules rules_;
};

}  // namespace tessera

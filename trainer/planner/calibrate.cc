#include "trainer/planner/calibrate.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "autograd/ops/ops.h"
#include "parallel/cuda/runtime.h"
#include "trainer/job/op_check.h"

namespace tessera {
namespace {

// Runs benchmarks in interleaved rounds, so that drift in a machine's speed affects all equally.
class Bench {
 public:
  explicit Bench(World& world) : everyone_(world.Everyone()), device_(world.device()) {}

  void Add(const std::string& name, int repeats, std::function<void()> work) {
    entries_[name] = {repeats, std::move(work)};
  }

  void Run(int rounds) {
    for (int round = -1; round < rounds; ++round) {
      for (auto& [name, entry] : entries_) {
        const auto start = Settle();
        for (int i = 0; i < entry.repeats; ++i) entry.work();
        const std::chrono::duration<double> own = Finish() - start;
        const std::chrono::duration<double> took = Settle() - start;
        if (round < 0) continue;
        entry.seconds.push_back(took.count() / entry.repeats);
        entry.own_seconds.push_back(own.count() / entry.repeats);
      }
    }
  }

  // The median over the rounds of the slowest rank's time.
  double Seconds(const std::string& name) const {
    return at::tensor(entries_.at(name).seconds).median().item<double>();
  }

  double OwnSeconds(const std::string& name) const {
    return at::tensor(entries_.at(name).own_seconds).median().item<double>();
  }

  // Each rank's `own` value. A collective.
  std::vector<double> Gathered(double own) const {
    const at::Tensor all = everyone_.AllGather(at::tensor(own, at::kDouble), 0, everyone_.size());
    return {all.data_ptr<double>(), all.data_ptr<double>() + all.numel()};
  }

 private:
  struct Entry {
    int repeats;
    std::function<void()> work;
    std::vector<double> seconds;
    std::vector<double> own_seconds;
  };

  std::chrono::steady_clock::time_point Finish() const {
    at::zeros({}, device_).item();  // Synchronizes with a GPU.
    return std::chrono::steady_clock::now();
  }

  std::chrono::steady_clock::time_point Settle() const {
    Finish();
    everyone_.Barrier();
    return std::chrono::steady_clock::now();
  }

  Group everyone_;
  at::Device device_;
  std::map<std::string, Entry> entries_;
};

struct Sizes {
  int64_t tokens;
  int64_t width;
  int64_t heads;
  int64_t pass_bytes;
  int64_t call_bytes;
};
constexpr Sizes kCpuSizes{512, 1024, 4, 32 << 20, 8 << 20};
constexpr Sizes kGpuSizes{8192, 8192, 32, 1 << 30, 256 << 20};
constexpr int64_t kHeadDim = 64;

// Rounds to three significant digits.
double Rounded(double value) {
  return absl::SimpleAtod(absl::StrFormat("%.3g", value), &value) ? value : 0;
}

// Returns a benchmark of the forward and backward of `function` on random inputs.
std::function<void()> ForwardAndBackward(
    const std::vector<std::vector<int64_t>>& shapes, const at::TensorOptions& options,
    const std::function<at::Tensor(const std::vector<at::Tensor>&)>& function) {
  std::vector<at::Tensor> inputs;
  inputs.reserve(shapes.size());
  for (const auto& shape : shapes) inputs.push_back(at::rand(shape, options).requires_grad_());
  return [=, gradient = at::rand_like(function(inputs))] {
    torch::autograd::grad({function(inputs)}, inputs, {gradient});
  };
}

at::Tensor Linear(const std::vector<at::Tensor>& in) {
  return ops::Linear(in[0], in[1], {}, Kernels::kFast);
}

void AddArithmetic(Bench& bench, const std::string& name, const Sizes& sizes,
                   const at::TensorOptions& options) {
  bench.Add(name, 2,
            ForwardAndBackward({{sizes.tokens, sizes.width}, {sizes.width, sizes.width}}, options,
                               Linear));
  const std::vector<int64_t> heads = {2, sizes.tokens, sizes.heads, kHeadDim};
  bench.Add(name + " attention", 1,
            ForwardAndBackward({heads, heads, heads}, options, [](const auto& in) {
              return ops::CausalAttention(in[0], in[1], in[2], Kernels::kFast).output;
            }));
}

config::Arithmetic ArithmeticOf(const Bench& bench, const std::string& name, const Sizes& sizes) {
  const auto tokens = static_cast<double>(sizes.tokens);
  const double product =
      6 * tokens * static_cast<double>(sizes.width * sizes.width) / bench.Seconds(name);
  // Forward and backward are seven matmuls over the causal half of the logits, for two samples.
  const double attention = 7 * 2 * tokens * tokens * static_cast<double>(sizes.heads * kHeadDim) /
                           bench.Seconds(name + " attention");
  config::Arithmetic arithmetic;
  arithmetic.set_flops_per_second(Rounded(product));
  arithmetic.set_attention_share(Rounded(std::min(1.0, attention / product)));
  return arithmetic;
}

// Measures the fraction of the matmul rate that each GPU backend of attention, and the grouped
// matmul, reaches.
void MeasureBackEnds(at::Device device, config::Arithmetic& arithmetic) {
  using enum ops::Form;
  using enum ops::Op;
  using Own = config::Arithmetic;
  for (const auto& [use, form, set] :
       {std::tuple{ops::OpUse{kAttention, 128}, kMemoryEfficient, &Own::set_attention_share},
        {{kAttention, 128}, kCudnn, &Own::set_cudnn_attention_share},
        {{kAttention, 128}, kFlash, &Own::set_flash_attention_share},
        {{kLineAttention, 32}, kGpuKernel, &Own::set_line_attention_share},
        {{kGroupedMatmul}, kCutlass, &Own::set_grouped_matmul_share}}) {
    const Trial trial{use, device, at::kBFloat16};
    if (std::ranges::count(trial.Forms(), form) == 0 || !trial.Error(form).ok()) continue;
    (arithmetic.*
     set)(Rounded(std::min(1.0, trial.Measure(form).flops / arithmetic.flops_per_second())));
  }
}

// One kind of link, measured between pairs of the ranks that it joins. A rank is paired with the
// one after it and with the one before it, in two turns.
class LinkBench {
 public:
  LinkBench(World& world, const std::string& name, const std::vector<int>& line, Bench& bench,
            const Sizes& sizes)
      : name_(name), bytes_(static_cast<double>(sizes.call_bytes)) {
    const auto own = std::ranges::find(line, world.rank()) - line.begin();
    const int64_t count = std::ssize(line);
    const at::Tensor large = at::zeros({sizes.call_bytes / 4}, world.device());
    for (const int turn : {0, 1}) {
      int64_t other = own + ((own + turn) % 2 == 0 ? 1 : -1);
      if (count % 2 == 0 && count > 2) other = (other + count) % count;
      Group pair;
      if (other >= 0 && other < count) {
        pair = world.GroupOf(name, {line[std::min(own, other)], line[std::max(own, other)]});
        turns_.push_back(absl::StrCat(name, turn));
      }
      const at::Tensor small = at::zeros({pair.size()}, large.options().dtype(at::kByte));
      bench.Add(absl::StrCat(name, turn, " latency"), 50,
                [=] { pair.AllGather(pair.LocalSlice(small, 0), 0, pair.size()); });
      bench.Add(absl::StrCat(name, turn), 2,
                [=] { pair.AllGather(pair.ReduceScatter(large, 0), 0, large.numel()); });
    }
  }

  // Adds the ranks' rates, and returns the typical link, if any rank has one. A collective.
  std::optional<config::Link> Conclude(const Bench& bench,
                                       std::vector<Calibration::Rates>& all) const {
    double rate = 0;
    double latency = 0;
    for (const std::string& turn : turns_) {
      // Each of the two collectives sends half of the bytes.
      rate = std::max(rate, bytes_ / bench.OwnSeconds(turn));
      latency += bench.OwnSeconds(turn + " latency") / static_cast<double>(turns_.size());
    }
    const Calibration::Rates rates{name_, false, bench.Gathered(rate)};
    const Calibration::Rates latencies{.by_rank = bench.Gathered(latency)};
    if (rates.Median() == 0) return std::nullopt;
    all.push_back(rates);
    config::Link link;
    link.set_latency_seconds(Rounded(latencies.Median()));
    link.set_bytes_per_second(Rounded(rates.Median()));
    return link;
  }

 private:
  std::string name_;
  double bytes_;
  std::vector<std::string> turns_;  // In which this rank has a partner.
};

// Returns the ranks on this rank's host, and the ranks with the same local rank on every host.
std::pair<std::vector<int>, std::vector<int>> LinesOfRanks(const World& world) {
  const std::vector<int>& hosts = world.HostNumbers();
  std::vector<int> places;
  places.reserve(hosts.size());
  for (std::map<int, int> counts; const int host : hosts) places.push_back(counts[host]++);
  const auto alike = [&](const std::vector<int>& keys) {
    std::vector<int> ranks;
    for (int rank = 0; rank < world.size(); ++rank) {
      if (keys[rank] == keys[world.rank()]) ranks.push_back(rank);
    }
    return ranks;
  };
  return {alike(hosts), alike(places)};
}

}  // namespace

double Calibration::Rates::Median() const {
  std::vector<double> sorted = by_rank;
  std::erase(sorted, 0);
  std::ranges::sort(sorted);
  return sorted.empty() ? 0 : sorted[sorted.size() / 2];
}

std::vector<int> Calibration::Rates::Slow(double share) const {
  const double least = share * Median();
  std::vector<int> slow;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (by_rank[rank] > 0 && by_rank[rank] < least) slow.push_back(rank);
  }
  return slow;
}

Calibration Calibrate(World& world, int rounds) {
  const at::Device device = world.device();
  const Sizes sizes = device.is_cpu() ? kCpuSizes : kGpuSizes;
  const auto [inside, between] = LinesOfRanks(world);
  Bench bench(world);
  AddArithmetic(bench, "float32", sizes, at::device(device).dtype(at::kFloat));
  AddArithmetic(bench, "bfloat16", sizes, at::device(device).dtype(at::kBFloat16));
  bench.Add("pass", 2,
            [x = at::zeros({sizes.pass_bytes / 4}, device),
             y = at::zeros({sizes.pass_bytes / 4}, device)] { x.add_(y); });
  bench.Add("three operations", 100, ForwardAndBackward({{8, 8}, {8, 8}}, device, Linear));
  const LinkBench inside_link(world, "link inside a host", inside, bench, sizes);
  const LinkBench between_link(world, "link between hosts", between, bench, sizes);
  bench.Run(rounds);
  const std::string usual = device.is_cpu() ? "float32" : "bfloat16";
  const double flops = 6 * static_cast<double>(sizes.tokens * sizes.width * sizes.width);
  std::vector<Calibration::Rates> rates = {
      {usual + " matmul", true, bench.Gathered(flops / bench.OwnSeconds(usual))},
      {"memory", false,
       bench.Gathered(3 * static_cast<double>(sizes.pass_bytes) / bench.OwnSeconds("pass"))}};

  config::Hardware hardware;
  hardware.set_name(absl::StrFormat("%d x %s, calibrated", inside.size(),
                                    device.is_cpu()
                                        ? absl::StrFormat("%d-thread CPU", at::get_num_threads())
                                        : cuda::NameOf(device)));
  hardware.set_kind(device.is_cpu() ? config::Hardware::CPU : config::Hardware::GPU);
  if (!device.is_cpu()) hardware.set_compute_capability(cuda::CapabilityOf(device));
  hardware.set_devices_per_host(static_cast<int>(inside.size()));
  const auto memory = static_cast<double>(
      device.is_cpu() ? sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / std::ssize(inside)
                      : cuda::MemoryBytes(device));
  hardware.set_memory_bytes(Rounded(memory));
  hardware.set_reserved_bytes(Rounded(0.07 * memory));  // An estimate.
  hardware.set_memory_bytes_per_second(
      Rounded(3 * static_cast<double>(sizes.pass_bytes) / bench.Seconds("pass")));
  // On a GPU, the host's time for an operation is hidden behind the work of earlier ones.
  hardware.set_operation_seconds(device.is_cpu() ? Rounded(bench.Seconds("three operations") / 3)
                                                 : 3e-6);
  *hardware.mutable_float32() = ArithmeticOf(bench, "float32", sizes);
  *hardware.mutable_bfloat16() = ArithmeticOf(bench, "bfloat16", sizes);
  if (!device.is_cpu()) MeasureBackEnds(device, *hardware.mutable_bfloat16());
  if (const auto link = inside_link.Conclude(bench, rates)) *hardware.mutable_inside_host() = *link;
  if (const auto link = between_link.Conclude(bench, rates))
    *hardware.mutable_between_hosts() = *link;
  return {hardware, rates};
}

}  // namespace tessera

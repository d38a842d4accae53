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
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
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

  void Run() {
    constexpr int kRounds = 15;
    for (int round = -1; round < kRounds; ++round) {
      for (auto& [name, entry] : entries_) {
        const auto start = Settle();
        for (int i = 0; i < entry.repeats; ++i) entry.work();
        const std::chrono::duration<double> took = Settle() - start;
        if (round >= 0) entry.seconds.push_back(took.count() / entry.repeats);
      }
    }
  }

  // The median over the rounds of the slowest rank's time.
  double Seconds(const std::string& name) const {
    return at::tensor(entries_.at(name).seconds).median().item<double>();
  }

 private:
  struct Entry {
    int repeats;
    std::function<void()> work;
    std::vector<double> seconds;
  };

  std::chrono::steady_clock::time_point Settle() const {
    at::zeros({}, device_).item();  // Synchronizes with a GPU.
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

void AddLink(Bench& bench, const std::string& name, const Group& group, const Sizes& sizes,
             at::Device device) {
  const at::Tensor small = at::zeros({group.size()}, at::device(device).dtype(at::kByte));
  const at::Tensor large = at::zeros({sizes.call_bytes / 4}, device);
  bench.Add(name + " latency", 50,
            [=] { group.AllGather(group.LocalSlice(small, 0), 0, group.size()); });
  bench.Add(name, 2, [=] { group.AllGather(group.ReduceScatter(large, 0), 0, large.numel()); });
}

// Solves Network's cost model for a link's latency and bandwidth.
config::Link LinkOf(const Bench& bench, const std::string& name, double members,
                    const Sizes& sizes) {
  config::Link link;
  link.set_latency_seconds(
      Rounded(bench.Seconds(name + " latency") / std::ceil(std::log2(members))));
  link.set_bytes_per_second(Rounded(2 * static_cast<double>(sizes.call_bytes) * (members - 1) /
                                    members / bench.Seconds(name)));
  return link;
}

// Returns the ranks on this rank's host, and the ranks with the same local rank on every host.
std::pair<Group, Group> GroupsByHost(World& world) {
  const std::vector<int> hosts = world.HostNumbers();
  std::vector<int> places;
  places.reserve(hosts.size());
  for (std::map<int, int> counts; const int host : hosts) places.push_back(counts[host]++);
  const auto alike = [&](const char* name, const std::vector<int>& keys) {
    std::vector<int> ranks;
    for (int rank = 0; rank < world.size(); ++rank) {
      if (keys[rank] == keys[world.rank()]) ranks.push_back(rank);
    }
    return world.GroupOf(name, ranks);
  };
  return {alike("inside a host", hosts), alike("between hosts", places)};
}

}  // namespace

config::Hardware Calibrate(World& world) {
  const at::Device device = world.device();
  const Sizes sizes = device.is_cpu() ? kCpuSizes : kGpuSizes;
  const auto [inside, between] = GroupsByHost(world);
  Bench bench(world);
  AddArithmetic(bench, "float32", sizes, at::device(device).dtype(at::kFloat));
  AddArithmetic(bench, "bfloat16", sizes, at::device(device).dtype(at::kBFloat16));
  bench.Add("pass", 2,
            [x = at::zeros({sizes.pass_bytes / 4}, device),
             y = at::zeros({sizes.pass_bytes / 4}, device)] { x.add_(y); });
  bench.Add("three operations", 100, ForwardAndBackward({{8, 8}, {8, 8}}, device, Linear));
  AddLink(bench, "inside", inside, sizes, device);
  AddLink(bench, "between", between, sizes, device);
  bench.Run();

  config::Hardware hardware;
  hardware.set_name(absl::StrFormat("%d x %s, calibrated", inside.size(),
                                    device.is_cpu()
                                        ? absl::StrFormat("%d-thread CPU", at::get_num_threads())
                                        : cuda::NameOf(device)));
  hardware.set_kind(device.is_cpu() ? config::Hardware::CPU : config::Hardware::GPU);
  if (!device.is_cpu()) hardware.set_compute_capability(cuda::CapabilityOf(device));
  hardware.set_devices_per_host(inside.size());
  const auto memory = static_cast<double>(
      device.is_cpu() ? sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / inside.size()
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
  if (inside.size() > 1) {
    *hardware.mutable_inside_host() = LinkOf(bench, "inside", inside.size(), sizes);
  }
  if (between.size() > 1) {
    *hardware.mutable_between_hosts() = LinkOf(bench, "between", between.size(), sizes);
  }
  return hardware;
}

}  // namespace tessera

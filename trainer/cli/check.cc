#include <ATen/ATen.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/format.h"
#include "parallel/agree.h"
#include "trainer/cli/commands.h"
#include "trainer/cli/job_facts.h"
#include "trainer/job/op_cases.h"
#include "trainer/job/op_check.h"
#include "trainer/planner/calibrate.h"

namespace tessera {
namespace {

using ops::Op;

// The table that `check` prints, and the checks that have failed on any rank.
struct Findings {
  // Adds a row. `measure` returns its remaining cells, and runs only if all ranks have passed. A
  // collective.
  void Add(std::vector<std::string> row, const absl::Status& own,
           const std::function<std::vector<std::string>()>& measure) {
    const absl::Status agreed =
        Agree(everyone, own.ok() ? own
                                 : absl::InternalError(absl::StrCat("on rank ", everyone.rank(),
                                                                    " it ", own.message())));
    if (!agreed.ok())
      failures.push_back(absl::StrCat(absl::StrJoin(row, ", "), ": ", agreed.message()));
    for (std::string& cell : agreed.ok() ? measure() : std::vector<std::string>{"FAILED", ""}) {
      row.push_back(std::move(cell));
    }
    table.push_back(std::move(row));
  }

  Group everyone;
  Table table = {{"Op", "Dtype", "By", "Error", "Rate"}};
  std::vector<std::string> failures;
};

int64_t UsualWidth(Op op) {
  if (op == Op::kAttention || op == Op::kLocalAttention || op == Op::kNormRope) return 128;
  if (op == Op::kDeltaRule) return 128;
  if (op == Op::kLineAttention) return 32;
  return op == Op::kNorm ? 4096 : 0;
}

std::string Describe(Trial::Rate rate) {
  if (rate.flops == 0)
    return absl::StrFormat("%.*f GB/s", rate.bytes < 1e9 ? 3 : 1, rate.bytes / 1e9);
  return rate.flops < 1e13 ? absl::StrFormat("%.0f GFLOP/s", rate.flops / 1e9)
                           : absl::StrFormat("%.0f TFLOP/s", rate.flops / 1e12);
}

void CheckOps(at::Device device, Findings& findings) {
  for (int number = 0; number < ops::kOpCount; ++number) {
    const auto op = static_cast<Op>(number);
    for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat}) {
      if (DtypeFor(op, dtype) != dtype) continue;
      const Trial trial{{op, UsualWidth(op)}, device, dtype};
      for (const ops::Form form : trial.Forms()) {
        if (form == ops::Form::kReference) continue;
        const absl::StatusOr<double> error = trial.Error(form);
        findings.Add({std::string(NameOf(op)), FormatDtype(dtype), std::string(NameOf(form))},
                     error.status(), [&] {
                       return std::vector{absl::StrFormat("%.0e", *error),
                                          Describe(trial.Measure(form))};
                     });
      }
    }
  }
}

// Checks and times each collective. The values are small integers, whose sums are exact in every
// dtype.
void CheckCollectives(World& world, at::ScalarType dtype, Findings& findings) {
  const Group group = world.GroupOf("world", world.Everyone().world_ranks(), Channel::kForeground);
  const at::Device device = world.device();
  const int64_t ranks = group.size();
  const int64_t part = CeilDiv(device.is_cpu() ? 1 << 21 : 1 << 24, ranks);
  const int64_t size = part * ranks;
  const at::Tensor index = at::arange(size, at::device(device).dtype(at::kInt));
  const at::Tensor owner = index.floor_divide(part);
  const auto pattern = [&](const at::Tensor& at, const auto& rank) {
    return ((at + rank) % 7 - 3).to(dtype);
  };
  const at::Tensor own = pattern(index, group.rank());
  at::Tensor sum = at::zeros_like(own);
  for (int rank = 0; rank < ranks % 7; ++rank) sum += pattern(index, rank);  // Any 7 ranks cancel.
  const std::vector<int64_t> even(ranks, part);

  const auto check = [&](const char* name, const at::Tensor& expected,
                         const std::function<at::Tensor()>& call) {
    const auto settled_time = [&] {
      at::zeros({}, device).item();
      group.Barrier();
      return std::chrono::steady_clock::now();
    };
    const bool is_equal = at::equal(call(), expected);
    findings.Add({name, FormatDtype(dtype), world.DescribeBackends()},
                 is_equal ? absl::OkStatus() : absl::InternalError("gave other values"), [&] {
                   constexpr int kRepeats = 3;
                   const auto start = settled_time();
                   for (int i = 0; i < kRepeats; ++i) call();
                   const std::chrono::duration<double> took = settled_time() - start;
                   const double rate = kRepeats * static_cast<double>(own.nbytes()) / took.count();
                   return std::vector<std::string>{"0", Describe({0, rate})};
                 });
  };
  check("all-reduce", sum, [&] { return group.StartAllReduce(own.clone()).Wait(); });
  check("reduce-scatter", group.LocalSlice(sum, 0), [&] { return group.ReduceScatter(own, 0); });
  check("all-gather", pattern(index, owner),
        [&] { return group.AllGather(group.LocalSlice(own, 0), 0, size); });
  check("all-to-all", pattern(index % part + group.rank() * part, owner),
        [&] { return group.AllToAll(own, even, even); });
  check("broadcast", pattern(index, 0),
        [&] { return group.StartBroadcast(own.clone(), 0).Wait(); });
  const auto neighbour = [&](int64_t step) {
    return static_cast<int>((group.rank() + step) % ranks);
  };
  check("send and receive", pattern(index, neighbour(1)), [&] {
    at::Tensor received = at::empty_like(own);
    group.Exchange({{own, neighbour(ranks - 1)}}, {{received, neighbour(1)}});
    return received;
  });
}

// Names each rank that is far slower than most, and its host. The table is for the first rank.
Table CompareRanks(World& world, Findings& findings) {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  const std::vector<std::string> places = GatherTexts(
      findings.everyone,
      absl::StrCat(name.data(),
                   world.device().is_cpu() ? "" : absl::StrCat(", GPU ", world.device().index())));
  const auto describe = [&](int rank) {
    return absl::StrCat("rank ", rank, places.empty() ? "" : " (" + places[rank] + ")");
  };
  Table table = {{"Each rank's", "Median", "Lowest", "On"}};
  for (const Calibration::Rates& rates : Calibrate(world, /*rounds=*/5).rates) {
    const auto shown = [&](double rate) {
      return Describe(rates.is_flops ? Trial::Rate{rate, 0} : Trial::Rate{0, rate});
    };
    const auto lowest = std::ranges::min_element(
        rates.by_rank, {}, [](double rate) { return std::pair(rate == 0, rate); });
    table.push_back({rates.name, shown(rates.Median()), shown(*lowest),
                     describe(static_cast<int>(lowest - rates.by_rank.begin()))});
    // Cores that a host shares out vary more than GPUs do.
    for (const int rank : rates.Slow(world.device().is_cpu() ? 0.4 : 0.8)) {
      findings.failures.push_back(absl::StrCat(rates.name, ": ", describe(rank), " has ",
                                               shown(rates.by_rank[rank]), ", where the median is ",
                                               shown(rates.Median())));
    }
  }
  return table;
}

}  // namespace

absl::Status Check(const Invocation& call) {
  World& world = call.world;
  call.console.Say(absl::StrCat("Checking ", world.size(), world.size() == 1 ? " rank" : " ranks",
                                ", with ", DescribeShare(world),
                                " a rank. The figures are the first rank's."));
  Findings findings{world.Everyone()};
  CheckOps(world.device(), findings);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat}) {
    if (world.size() > 1) CheckCollectives(world, dtype, findings);
  }
  call.console.SayLines(FormatTable(findings.table));
  if (world.size() > 1) call.console.SayLines("\n" + FormatTable(CompareRanks(world, findings)));
  if (findings.failures.empty()) {
    call.console.Say(absl::StrCat("All ", findings.table.size() - 1, " checks passed."));
    return absl::OkStatus();
  }
  return absl::InternalError(
      absl::StrCat("These failed:\n  ", absl::StrJoin(findings.failures, "\n  ")));
}

}  // namespace tessera

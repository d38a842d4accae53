#include "trainer/planner/rank_trace.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <memory>
#include <new>
#include <utility>

#include "parallel/backends/simulated.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// The micro-batches, in order, whose activations' shapes are still to be sent and received.
struct PendingTransfers {
  std::deque<int> sends;
  std::deque<int> receives;
};

// A backend that stands in for the other pipeline stages. Its transfers take no time, and keep no
// device tensor alive.
class Neighbours final : public Backend {
 public:
  Neighbours(std::shared_ptr<Backend> inner, PendingTransfers& agenda, ActivationShapes& handovers)
      : inner_(std::move(inner)), agenda_(agenda), handovers_(handovers) {}

  Waiter Start(Call call) override {
    if (call.kind != Call::Kind::kExchange) return inner_->Start(std::move(call));
    for (const auto& [tensor, peer] : call.sends) {
      if (tensor.is_cpu()) handovers_[Take(agenda_.sends)] = tensor;
    }
    for (const auto& [tensor, peer] : call.receives) {
      if (tensor.is_cpu()) tensor.copy_(handovers_.at(Take(agenda_.receives)));
    }
    return [] {};
  }

 private:
  static int Take(std::deque<int>& queue) {
    TORCH_CHECK(!queue.empty(), "The schedule has no such transfer");
    const int first = queue.front();
    queue.pop_front();
    return first;
  }

  std::shared_ptr<Backend> inner_;
  PendingTransfers& agenda_;
  ActivationShapes& handovers_;
};

// Cuts a step at the starts of its actions, and at the end of the last.
RankTrace Cut(const Actions& actions, double start, double end,
              const std::vector<Interval>& intervals, const SimulatedDevice& device) {
  const std::vector<SimulatedDevice::Change> changes = device.Changes();
  RankTrace trace;
  std::vector<std::pair<double, TraceSegment*>> segments = {{start, &trace.before}};
  double actions_end = start;
  auto next = actions.begin();
  for (Interval interval : intervals) {
    if (interval.depth == 0 && next != actions.end() && interval.name == next->Describe()) {
      segments.emplace_back(interval.begin, &trace.actions[*next++]);
      actions_end = interval.end;
    } else if (interval.depth == 0 && next == actions.end() &&
               segments.back().second != &trace.after) {
      segments.emplace_back(actions_end, &trace.after);
    }
    interval.begin -= segments.back().first;
    interval.end -= segments.back().first;
    segments.back().second->intervals.push_back(std::move(interval));
  }
  auto change = changes.begin();
  for (; change != changes.end() && change->time < start; ++change) {
    trace.at_rest.Of(change->use) += change->bytes;
  }
  auto stretch =
      std::ranges::lower_bound(device.stretches(), start, {}, &SimulatedDevice::Stretch::begin);
  for (size_t i = 0; i < segments.size(); ++i) {
    const double until = i + 1 < segments.size() ? segments[i + 1].first : end;
    TraceSegment& segment = *segments[i].second;
    segment.seconds = until - segments[i].first;
    for (; stretch != device.stretches().end() && stretch->begin < until; ++stretch) {
      segment.spent.seconds[stretch->kind] += stretch->seconds;
    }
    for (; change != changes.end() && change->time < until; ++change) {
      segment.at_end.Of(change->use) += change->bytes;
      if (segment.at_end.total() > segment.at_peak.total()) segment.at_peak = segment.at_end;
    }
  }
  return trace;
}

absl::StatusOr<RankTrace> SimulateStep(Job& job, SimulatedDevice& device,
                                       PendingTransfers& agenda) {
  for (const auto& [name, region, values] : job.State()) {
    ops::TagMemory(
        values, name.starts_with(kOptimizerPrefix) ? MemoryUse::kOptimizer : MemoryUse::kWeights);
  }
  const int64_t micro_batches =
      job.settings().batch.MicroBatches(job.layout().mesh().Size(Layout::DataAxes()));
  const Actions actions = job.runner()
                              .partition()
                              .ForTraining(static_cast<int>(micro_batches))
                              .actions[job.engine().groups().pipeline.rank()];
  for (const auto& [kind, chunk, micro_batch] : actions) {
    if (kind == Action::kSendOutputs) agenda.sends.push_back(micro_batch);
    if (kind == Action::kReceiveInputs) agenda.receives.push_back(micro_batch);
  }

  // Each reading advances the clock minimally, so that it is ordered against the allocations around
  // it.
  const auto read_clock = [&now = device.clock()->now] {
    return now = std::nextafter(now, std::numeric_limits<double>::infinity());
  };
  const Timeline timeline(read_clock);
  device.TakeLaunches();
  const double start = read_clock();
  TESSERA_RETURN_IF_ERROR(job.Backpropagate().status());
  job.Update();
  RankTrace trace = Cut(actions, start, read_clock(), timeline.intervals(), device);
  trace.launches = device.TakeLaunches();
  trace.assumptions = device.assumptions();
  return trace;
}

}  // namespace

absl::StatusOr<RankTrace> SimulateRank(const config::Config& config, const Registry& registry,
                                       const Cluster& cluster, int rank,
                                       ActivationShapes& handovers,
                                       const std::function<void(const Job&)>& look) {
  SimulatedDevice device(cluster.hardware, cluster.options);
  PendingTransfers agenda;
  World world = World::Simulated(
      rank, cluster.options.ranks, cluster.network.ranks_per_host,
      [&](const Membership& membership) -> std::shared_ptr<Backend> {
        auto backend = MakeSimulatedBackend(membership, cluster.network, device.clock());
        if (membership.name != Layout::kPipeline) return backend;
        return std::make_shared<Neighbours>(std::move(backend), agenda, handovers);
      });
  try {
    TESSERA_ASSIGN_OR_RETURN(Job job, Job::Create(config, registry, world));
    look(job);
    return SimulateStep(job, device, agenda);
  } catch (const c10::NotImplementedError& error) {
    return absl::UnimplementedError(
        absl::StrCat("plan cannot play this model: ", error.what_without_backtrace(), "."));
  } catch (const std::bad_alloc&) {
    if (!device.is_full()) throw;
    return TooLarge();
  }
}

}  // namespace tessera

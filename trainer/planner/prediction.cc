#include "trainer/planner/prediction.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/format.h"
#include "parallel/status.h"
#include "trainer/job/settings.h"
#include "trainer/planner/rank_trace.h"

namespace tessera {
namespace {

constexpr int64_t kMaxActions = 1 << 20;
constexpr size_t kMaxIntervals = 40'000;

absl::Status CheckCanSimulate(const Settings& settings, const Hardware& hardware) {
  const WorldOptions& world = settings.world;
  const bool wants_gpu = world.device == DeviceKind::kCuda || world.backend == BackendKind::kNccl;
  if (hardware.is_gpu() ? world.device == DeviceKind::kCpu : wants_gpu) {
    return BadInput("The config is for ", wants_gpu ? "GPUs" : "CPUs", ", but the hardware \"",
                    hardware.name(), "\" is not. Choose another with --hardware.");
  }
  if ((settings.engine.cpu_offload || settings.stages.offload_blocks) && hardware.is_gpu() &&
      !hardware.describes_host()) {
    return BadInput(
        settings.engine.cpu_offload ? "fsdp.cpu_offload" : "fsdp.activation_cpu_offload",
        " is true, but the hardware \"", hardware.name(),
        "\" has no to_host and host_memory_bytes_per_second.");
  }
  return absl::OkStatus();
}

// Facts about the whole job, taken from the first rank that is simulated.
struct Outline {
  explicit Outline(const Job& job)
      : partition(job.runner().partition()),
        work(partition.ranks()),
        description(job.DescribeLayout()),
        parameters(job.CountParameters()),
        tokens_per_sample(static_cast<double>(job.source().tokens_per_sample())) {
    for (size_t i = 0; const StagePlan::Entry& entry : job.runner().plan().entries) {
      absl::StrAppend(&work[partition.RankOf(i)], partition.ChunkOf(i) / partition.ranks(), " ",
                      entry.stage.is_block ? "" : entry.stage.name, " ", entry.gathered.size(),
                      entry.recompute ? " twice\n" : "\n");
      ++i;
    }
    work.front() += "first";
    work.back() += "last";
    if (const std::optional<double> flops = job.flops_per_token()) {
      flops_per_sample = *flops * tokens_per_sample;
    }
  }

  Partition partition;
  // By pipeline stage, a summary of its work. Stages with equal summaries share one trace.
  std::vector<std::string> work;
  std::string description;
  int64_t parameters;
  double tokens_per_sample;
  std::optional<double> flops_per_sample;
};

// What a checkpoint has of the job's pipeline stage, without the tensors that are `counted`
// already.
int64_t BytesToStore(const Job& job, std::set<std::string>& counted) {
  for (const Parameter& parameter : job.engine().parameters()) {
    if (job.settings().lora && !parameter.tensor.requires_grad()) counted.insert(parameter.name);
  }
  int64_t bytes = 0;
  for (const auto& [name, region, values] : job.State()) {
    if (!counted.insert(name).second) continue;
    bytes += c10::multiply_integers(region.whole_shape()) * values.element_size();
  }
  return bytes;
}

// The run's length in steps of the full batch, or from its schedule's start in a later phase.
std::optional<double> StepsOf(const config::Config& config, const Settings& settings,
                              double tokens_per_sample) {
  const absl::StatusOr<TrainingSchedule> schedule = TrainingSchedule::Create(
      settings.schedule, {.tokens_per_sample = static_cast<int64_t>(tokens_per_sample)});
  if (config.has_epochs() || !schedule.ok()) return std::nullopt;
  const int64_t before = config.phase().empty() ? 0 : settings.schedule.start_step;
  return std::max(0.0, static_cast<double>(schedule->last_tokens()) / tokens_per_sample /
                               static_cast<double>(settings.batch.global_size) -
                           static_cast<double>(before));
}

// Simulates the stages of one pipeline, and owns their rank traces.
struct StageTraces {
  absl::Status Play(const config::Config& config, const Registry& registry, const Cluster& cluster,
                    const std::vector<int>& ranks, std::optional<int> chosen) {
    ActivationShapes handovers;
    std::set<std::string> stored;
    const auto look = [&](const Job& job) {
      if (!outline) outline.emplace(job);
      stored_bytes.push_back(BytesToStore(job, stored));
    };
    for (size_t stage = 0; stage < ranks.size(); ++stage) {
      size_t player = stage;
      if (outline && ranks[stage] != chosen) {
        player = std::ranges::find(outline->work, outline->work[stage]) - outline->work.begin();
      }
      if (player == stage) {
        TESSERA_ASSIGN_OR_RETURN(
            traces[stage], SimulateRank(config, registry, cluster, ranks[stage], handovers, look));
      } else {
        stored_bytes.push_back(stored_bytes.at(player));
      }
      members.push_back({ranks[stage], &traces.at(player)});
    }
    return absl::OkStatus();
  }

  std::optional<Outline> outline;
  std::vector<int64_t> stored_bytes;  // By stage.
  std::map<size_t, RankTrace> traces;
  std::vector<PipelineSimulation::Member> members;
};

void AddView(const PipelineSimulation& simulation, const std::vector<int>& line,
             const PlanRequest& request, Prediction& prediction) {
  const int stages = static_cast<int>(line.size());
  std::vector<Memory>& peaks = prediction.peaks;
  for (int stage = 0; stage < stages; ++stage) peaks.push_back(simulation.PeakOf(stage));
  prediction.stage = static_cast<int>(
      request.as_rank ? std::ranges::find(line, *request.as_rank) - line.begin()
                      : std::ranges::max_element(peaks, {}, &Memory::total) - peaks.begin());
  prediction.peak_bytes = std::ranges::max(peaks, {}, &Memory::total).total();
  prediction.rank = line[prediction.stage];
  prediction.traffic = simulation.TrafficOf(prediction.stage);
  prediction.spent = simulation.SpentBy(prediction.stage);
  for (int stage = 0; stage < stages && !request.memory_limit; ++stage) {
    prediction.intervals[line[stage]] =
        simulation.IntervalsOf(stage, stage == prediction.stage ? kMaxIntervals : 0);
  }
}

bool GroupsSpanEqualHosts(const Mesh& mesh, const Network& network) {
  for (const Mesh::Axis& axis : mesh.axes()) {
    if (axis.size == 1) continue;
    std::set<int> counts;
    for (const std::vector<int>& group : mesh.Groups({axis.name})) {
      counts.insert(network.SpreadOf(group).hosts);
    }
    if (counts.size() > 1) return false;
  }
  return true;
}

std::set<std::string> AssumptionsOf(const Settings& settings, const Hardware& hardware,
                                    const Mesh& mesh, const Network& network) {
  std::set<std::string> sentences;
  if (settings.world.backend == BackendKind::kGloo ||
      (hardware.is_gpu() && settings.world.backend == BackendKind::kSharedMemory)) {
    sentences.insert("The links are taken to be as fast with this backend.");
  }
  if (settings.layers.fp8 && !hardware.has_fp8()) {
    sentences.insert(
        "The hardware has no rate for fp8, which a GPU below compute capability 8.9 refuses.");
  }
  if (!GroupsSpanEqualHosts(mesh, network)) {
    sentences.insert(
        "Some groups span more hosts than others of their axis. The times are of the first "
        "rank's.");
  }
  return sentences;
}

// Predicts as if every pipeline were like the one that contains the requested rank.
absl::StatusOr<Prediction> OfOnePipeline(config::Config config, const Registry& registry,
                                         const Hardware& hardware, const PlanRequest& request) {
  TESSERA_ASSIGN_OR_RETURN(const Settings settings, Settings::From(config));
  TESSERA_RETURN_IF_ERROR(CheckCanSimulate(settings, hardware));
  Cluster cluster{.hardware = hardware,
                  .options = {request.memory_limit, request.ranks, request.expert_spread}};
  TESSERA_ASSIGN_OR_RETURN(cluster.network, hardware.NetworkFor(request.ranks));

  TESSERA_ASSIGN_OR_RETURN(
      Layout layout,
      settings.layout.Create(request.ranks, cluster.network.HostOf(request.ranks - 1) + 1));
  Prediction prediction{std::move(layout)};
  const Mesh& mesh = prediction.layout.mesh();
  prediction.assumptions = AssumptionsOf(settings, hardware, mesh, cluster.network);
  cluster.network.shares_memory &= settings.world.backend != BackendKind::kGloo;

  const int parts = mesh.Size(Layout::DataAxes());
  const int64_t count = prediction.micro_batches = settings.batch.MicroBatches(parts);
  if (count * prediction.layout.pipeline_degree() >
      kMaxActions / settings.stages.pipeline.chunks_per_rank) {
    return BadInput("data.micro_batch_size makes ", count, " micro-batches a step. plan takes ",
                    kMaxActions, " at most, over all chunks of a pipeline.");
  }
  config::Data& data = *config.mutable_data();
  data.set_prefetch(false);
  data.clear_batch_ramp();  // The plan is of a step with the full batch.
  // The batch shrinks only if this rank has a full share, as it would otherwise run out of samples.
  const bool has_full_share =
      data.global_batch_size() % parts == 0 ||
      mesh.IndexInGroup(request.as_rank.value_or(0), Layout::DataAxes()) == 0;
  // In a pipeline, the second backward completes the first's last reduce-scatter, which allocates.
  const int64_t simulated = mesh.Size({Layout::kPipeline}) > 1 ? 4 : 3;
  if (has_full_share && count > std::max(request.max_micro_batches, simulated)) {
    data.set_global_batch_size(data.global_batch_size() -
                               (count - simulated) * data.micro_batch_size() * parts);
  }
  const std::vector<int> line = mesh.GroupOf(request.as_rank.value_or(0), {Layout::kPipeline});
  StageTraces stage_traces;
  TESSERA_RETURN_IF_ERROR(stage_traces.Play(config, registry, cluster, line, request.as_rank));
  for (auto& [stage, trace] : stage_traces.traces) prediction.assumptions.merge(trace.assumptions);

  const Outline& outline = stage_traces.outline.value();
  const PipelineSimulation simulation(stage_traces.members,
                                      outline.partition.ForTraining(static_cast<int>(count)),
                                      cluster.network);
  AddView(simulation, line, request, prediction);
  if (data.global_batch_size() == settings.batch.global_size) {
    prediction.launches = stage_traces.members[prediction.stage].trace->launches;
  }
  prediction.description = outline.description;
  prediction.parameters = outline.parameters;
  prediction.bytes_for_tensors = hardware.bytes_for_tensors();
  prediction.step_seconds = simulation.seconds();
  prediction.bubble = simulation.bubble();
  prediction.precision = FormatDtype(settings.engine.param_dtype.value()) +
                         (settings.layers.fp8 ? " with fp8 matmuls" : "");
  prediction.checkpoint_bytes = c10::sum_integers(stage_traces.stored_bytes);
  if (const std::optional<double> steps = StepsOf(config, settings, outline.tokens_per_sample)) {
    prediction.run_seconds = *steps * prediction.step_seconds;
  }
  const double samples_per_second =
      static_cast<double>(settings.batch.global_size) / simulation.seconds();
  prediction.tokens_per_second = samples_per_second * outline.tokens_per_sample;
  if (outline.flops_per_sample) {
    prediction.mfu = samples_per_second * *outline.flops_per_sample / request.ranks /
                     settings.peak_flops_per_rank.value_or(
                         hardware.PeakFlops(settings.engine.param_dtype.value()));
  }
  if (request.memory_limit && prediction.peak_bytes > *request.memory_limit) return TooLarge();
  return prediction;
}

}  // namespace

// Rank 0's pipeline has the largest share of whatever does not divide evenly, and so sets the step
// time.
absl::StatusOr<Prediction> Prediction::Of(const config::Config& config, const Registry& registry,
                                          const Hardware& hardware, const PlanRequest& request) {
  TESSERA_ASSIGN_OR_RETURN(Prediction own, OfOnePipeline(config, registry, hardware, request));
  if (own.intervals.contains(0) || !request.as_rank) return own;
  PlanRequest usual = request;
  usual.as_rank.reset();
  TESSERA_ASSIGN_OR_RETURN(Prediction whole, OfOnePipeline(config, registry, hardware, usual));
  whole.peak_bytes = std::max(whole.peak_bytes, own.peak_bytes);
  whole.rank = own.rank;
  whole.stage = own.stage;
  whole.peaks = std::move(own.peaks);
  whole.traffic = std::move(own.traffic);
  whole.spent = own.spent;
  whole.intervals = std::move(own.intervals);
  return whole;
}

std::vector<std::pair<std::string, double>> Prediction::Breakdown() const {
  std::vector<std::pair<std::string, double>> parts;
  parts.reserve(spent.seconds.size() + traffic.size() + 1);
  for (size_t kind = 0; kind < spent.seconds.size(); ++kind) {
    parts.emplace_back(TimeSpent::kNames[kind], spent.seconds[kind]);
  }
  for (const auto& [group, own] : traffic) {
    parts.emplace_back(absl::StrCat("waits for the ", group, " group"), own.exposed_seconds);
  }
  double rest = step_seconds;
  for (const auto& [name, seconds] : parts) rest -= seconds;
  parts.emplace_back(peaks.size() > 1 ? "the pipeline's bubble" : "waits for other ranks", rest);
  std::erase_if(parts, [this](const auto& part) { return part.second < 5e-3 * step_seconds; });
  std::ranges::stable_sort(parts, std::greater(), [](const auto& part) { return part.second; });
  return parts;
}

double Prediction::exposed_seconds() const {
  double seconds = 0;
  for (const auto& [group, own] : traffic) seconds += own.exposed_seconds;
  return seconds;
}

}  // namespace tessera

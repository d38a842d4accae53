#include "trainer/planner/search.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <future>
#include <iterator>
#include <limits>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "parallel/bounds.h"
#include "parallel/host.h"
#include "parallel/status.h"
#include "trainer/job/settings.h"

namespace tessera {
namespace {

using Found = Search::Found;
using Choices = std::vector<Candidate>;

constexpr size_t kFinalists = 4;

double SecondsOf(const Found& found) { return found.prediction.step_seconds; }

double WaitsForShards(const Prediction& prediction) {
  double seconds = 0;
  for (const auto& [group, traffic] : prediction.traffic) {
    if (group.ends_with(Layout::kShard)) seconds += traffic.exposed_seconds;
  }
  return seconds;
}

std::string FirstLine(const absl::Status& status) {
  return std::string(status.message().substr(0, status.message().find('\n')));
}

// Refuses the fields that would contradict the config that the search prints, which cannot unset
// them.
absl::Status CheckIsOpen(const config::Parallelism& parallelism) {
  const config::Fsdp& fsdp = parallelism.fsdp();
  const bool only_shards = fsdp.sharding_strategy() == config::Fsdp::FULL_SHARD ||
                           fsdp.sharding_strategy() == config::Fsdp::SHARD_GRAD_OP;
  for (const auto& [field, is_set] :
       {std::pair{"fsdp.sharding_strategy", !only_shards},
        {"fsdp.process_group", !fsdp.process_group().empty()},
        {"fsdp.data_parallel_shard_degree", fsdp.data_parallel_shard_degree() > 0},
        {"fsdp.data_parallel_replicate_degree", fsdp.data_parallel_replicate_degree() > 0},
        {"fsdp.activation_checkpointing", fsdp.has_activation_checkpointing()},
        {"tensor.tensor_parallel_degree", parallelism.tensor().has_tensor_parallel_degree()}}) {
    if (is_set) return BadInput(field, " says what --search is to find. Leave it out.");
  }
  return absl::OkStatus();
}

class Searcher {
 public:
  Searcher(const MergedConfig& config, const Registry& registry, const Hardware& hardware,
           const PlanRequest& request, const Settings& settings, Search::Progress progress)
      : config_(config),
        registry_(registry),
        hardware_(hardware),
        expert_spread_(request.expert_spread),
        progress_(std::move(progress)),
        plain_{.ranks = request.ranks},
        samples_(settings.batch.global_size),
        chunks_per_rank_(settings.stages.pipeline.chunks_per_rank) {}

  absl::StatusOr<Search> Run() {
    const absl::Status plain = FindDegrees();
    DeepenPipeline();
    SplitSequences();
    Choices replicated;
    for (const Candidate& candidate : Finalists()) {
      for (const int64_t replicas : Divisors(candidate.DataRanks())) {
        if (replicas > 1) replicated.emplace_back(candidate).replicas = static_cast<int>(replicas);
      }
    }
    TryAll(replicated);
    TryVariants(
        Candidate::kPipeline,
        {{" zero-bubble", "schedule: ZERO_BUBBLE chunks_per_rank: 1 split_before: [] "},
         {" zero-bubble x 2", "schedule: ZERO_BUBBLE chunks_per_rank: 2 split_before: [] "},
         {" interleaved x 2", "schedule: INTERLEAVED_1F1B chunks_per_rank: 2 split_before: [] "},
         {" interleaved x 4", "schedule: INTERLEAVED_1F1B chunks_per_rank: 4 split_before: [] "}});
    TryVariants(Candidate::kContext, {{" in a ring", "method: RING all_to_all_degree: 1 "}});
    if (result_.found.empty()) TESSERA_RETURN_IF_ERROR(plain);
    std::ranges::stable_sort(result_.found, {}, SecondsOf);
    return std::move(result_);
  }

 private:
  MergedConfig ConfigOf(const Candidate& candidate) const {
    MergedConfig config = config_;
    const absl::Status merged = config.MergeText(candidate.ToText(), "the search");
    TORCH_INTERNAL_ASSERT(merged.ok(), merged.message());
    return config;
  }

  absl::StatusOr<Prediction> Predict(const Candidate& candidate, int64_t memory_limit) const {
    return Prediction::Of(ConfigOf(candidate).config(), registry_, hardware_,
                          {.ranks = plain_.ranks,
                           .max_micro_batches = 0,
                           .memory_limit = memory_limit,
                           .expert_spread = expert_spread_});
  }

  // Validates a candidate cheaply. A job is checked before it allocates, so a negative memory limit
  // stops the simulation right after the checks.
  absl::Status Check(const Candidate& candidate) const {
    const absl::Status status = Predict(candidate, /*memory_limit=*/-1).status();
    return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
  }

  // Finds the degrees that the model accepts on each axis alone. Returns the status of plain FSDP.
  absl::Status FindDegrees() {
    const absl::Status plain = Check(plain_);
    for (size_t axis = 0; axis < degrees_.size(); ++axis) {
      std::optional<std::string> reason;
      for (const int64_t divisor : Divisors(plain_.ranks)) {
        const auto degree = static_cast<int>(divisor);
        const std::string name = absl::StrCat(Candidate::kAxisNames[axis], " ", degree);
        if (const int host = hardware_.devices_per_host();
            axis == Candidate::kTensor && plain_.ranks > host && host % degree != 0) {
          result_.dropped["A tensor group would cross hosts."].push_back(name);
          continue;
        }
        const absl::Status status =
            degree == 1 ? absl::OkStatus()
                        : Check(plain_.With(static_cast<Candidate::Axis>(axis), degree));
        if (status.ok() || (!plain.ok() && status == plain)) {
          degrees_[axis].insert(degree);
          continue;
        }
        reason = reason.value_or(FirstLine(status));
        result_.dropped[*reason].push_back(name);
      }
    }
    return config_.Locate(plain);
  }

  Choices Widened(const Choices& meshes, Candidate::Axis axis) const {
    Choices widened;
    for (const Candidate& mesh : meshes) {
      for (const int degree : degrees_[axis]) {
        if (mesh.With(axis, degree).IsWhole()) widened.push_back(mesh.With(axis, degree));
      }
    }
    return widened;
  }

  // The fastest of those that were found from index `first` on, or null.
  const Found* FastestFrom(size_t first) const {
    const auto some = std::span(result_.found).subspan(first);
    return some.empty() ? nullptr : &*std::ranges::min_element(some, {}, SecondsOf);
  }

  // At each depth, finds the best expert degree and then, for that, the best tensor degree.
  void DeepenPipeline() {
    double before = std::numeric_limits<double>::infinity();
    bool is_hopeless = false;
    for (const int stages : degrees_[Candidate::kPipeline]) {
      const Candidate base = plain_.With(Candidate::kPipeline, stages);
      if (is_hopeless) {
        result_.dropped["A shallower pipeline is already far slower than the best."].push_back(
            base.DescribeMesh());
        continue;
      }
      const size_t first = result_.found.size();
      Choices meshes = Widened({base}, Candidate::kExpert);
      TuneAll(meshes);
      if (const Found* const best = FastestFrom(first)) {
        meshes = {base.With(Candidate::kExpert, best->candidate.degrees[Candidate::kExpert])};
      }
      meshes = Widened(meshes, Candidate::kTensor);
      std::erase_if(meshes,
                    [](const Candidate& mesh) { return mesh.degrees[Candidate::kTensor] == 1; });
      TuneAll(meshes);
      if (const Found* const best = FastestFrom(first)) {
        is_hopeless = SecondsOf(*best) > std::max(before, 1.25 * SecondsOf(*FastestFrom(0)));
        before = SecondsOf(*best);
      }
    }
  }

  // Raises the context or axial degree a step at a time, for as long as a mesh is a finalist or has
  // more data-parallel ranks than samples, or nothing fits.
  void SplitSequences() {
    std::set<decltype(plain_.degrees)> seen;
    for (bool goes_on = true; goes_on;) {
      Choices narrow = result_.found.empty() ? tried_ : Finalists();
      std::ranges::copy_if(tried_, std::back_inserter(narrow),
                           [this](const Candidate& mesh) { return mesh.DataRanks() > samples_; });
      Choices wider;
      for (const Candidate& candidate : narrow) {
        for (const Candidate::Axis axis : {Candidate::kContext, Candidate::kAxial}) {
          const auto next = degrees_[axis].upper_bound(candidate.degrees[axis]);
          if (next == degrees_[axis].end()) continue;
          const Candidate mesh = Candidate{plain_.ranks, candidate.degrees}.With(axis, *next);
          if (mesh.IsWhole() && seen.insert(mesh.degrees).second) wider.push_back(mesh);
        }
      }
      TuneAll(wider);
      goes_on = !wider.empty();
    }
  }

  // Whether the mesh's pipeline bubble leaves it a smaller share of the step for compute than the
  // best candidate so far has, even if a quarter of the best's compute were recomputation.
  bool IsOutrun(const Candidate& mesh) const {
    if (result_.found.empty()) return false;
    const Prediction& best = FastestFrom(0)->prediction;
    const auto turns = static_cast<double>(CeilDiv(samples_, mesh.DataRanks()) * chunks_per_rank_);
    return turns / (turns + mesh.degrees[Candidate::kPipeline] - 1) <
           0.75 * (1 - best.bubble - best.exposed_seconds() / best.step_seconds);
  }

  void TuneAll(const Choices& meshes) {
    Choices hopeful;
    for (const Candidate& mesh : meshes) {
      tried_.push_back(mesh);
      if (mesh.DataRanks() > samples_) {
        result_.dropped["It has more data-parallel ranks than samples."].push_back(
            mesh.DescribeMesh());
      } else if (IsOutrun(mesh)) {
        result_.dropped["Its bubble alone makes it slower than the best."].push_back(
            mesh.DescribeMesh());
      } else {
        hopeful.push_back(mesh);
      }
    }
    InParallel(hopeful, [this](const Candidate& mesh, Search& into) { Tune(mesh, into); });
  }

  // Doubles the micro-batch size while it fits and helps. Adds recomputation until a micro-batch
  // fits, and then more while FSDP's exposed traffic, which larger micro-batches hide, is a tenth
  // of the step or more.
  void Tune(Candidate candidate, Search& into) const {
    const int64_t most = CeilDiv(samples_, candidate.DataRanks());
    for (const auto recomputation :
         {Candidate::kNone, Candidate::kSelective, Candidate::kEverySecond, Candidate::kEvery}) {
      candidate.recomputation = recomputation;
      absl::Status status;
      while ((status = Try(candidate, into)).ok()) {
        const size_t count = into.found.size();
        const bool is_slower = count > 1 &&
                               into.found[count - 2].candidate.recomputation == recomputation &&
                               SecondsOf(into.found[count - 1]) > SecondsOf(into.found[count - 2]);
        if (is_slower || candidate.micro_batch_size == most) return;
        candidate.micro_batch_size = std::min(2 * candidate.micro_batch_size, most);
      }
      if (into.found.empty()) continue;
      const Prediction& last = into.found.back().prediction;
      if (WaitsForShards(last) < 0.1 * last.step_seconds) return;
    }
  }

  void TryAll(const Choices& candidates) {
    InParallel(candidates, [this](const Candidate& candidate, Search& into) {
      Try(candidate, into).IgnoreError();
    });
  }

  // Tries those that change the config, on the two fastest meshes that have the axis.
  void TryVariants(Candidate::Axis axis, const std::vector<Candidate::Variant>& variants) {
    std::ranges::stable_sort(result_.found, {}, SecondsOf);
    std::set<decltype(plain_.degrees)> meshes;
    Choices varied;
    for (const auto& [candidate, prediction] : result_.found) {
      if (candidate.degrees[axis] == 1 || meshes.size() == 2 ||
          !meshes.insert(candidate.degrees).second)
        continue;
      for (const Candidate::Variant& variant : variants) {
        Candidate other = candidate;
        other.variants[axis] = variant;
        if (ConfigOf(other).config().DebugString() != ConfigOf(candidate).config().DebugString())
          varied.push_back(other);
      }
    }
    TryAll(varied);
  }

  absl::Status Try(const Candidate& candidate, Search& into) const {
    if (progress_) {
      const std::scoped_lock lock(mutex_);
      progress_(tried_count_++, candidate);
    }
    absl::StatusOr<Prediction> prediction = Predict(candidate, hardware_.bytes_for_tensors());
    if (prediction.ok()) {
      into.found.emplace_back(candidate, *std::move(prediction));
      return absl::OkStatus();
    }
    into.dropped[FirstLine(prediction.status())].push_back(candidate.Describe());
    return prediction.status();
  }

  // The fastest candidate of each of the kFinalists best meshes, ranked without FSDP's waits.
  Choices Finalists() const {
    std::map<decltype(plain_.degrees), const Found*> fastest;
    for (const Found& found : result_.found) {
      const Found*& best = fastest[found.candidate.degrees];
      if (best == nullptr || SecondsOf(found) < SecondsOf(*best)) best = &found;
    }
    std::multimap<double, Candidate> by_potential;
    for (const auto& [degrees, found] : fastest) {
      by_potential.emplace(SecondsOf(*found) - WaitsForShards(found->prediction), found->candidate);
    }
    Choices finalists;
    for (const auto& [seconds, candidate] : by_potential) {
      if (finalists.size() < kFinalists) finalists.push_back(candidate);
    }
    return finalists;
  }

  // The result does not depend on the number of threads.
  void InParallel(const Choices& candidates,
                  const std::function<void(const Candidate&, Search&)>& work) {
    std::vector<Search> parts(candidates.size());
    std::atomic<size_t> next = 0;
    std::vector<std::future<void>> threads(
        std::min<size_t>(Host::OfThisProcess().cores, candidates.size()));
    for (std::future<void>& thread : threads) {
      thread = std::async(std::launch::async, [&] {
        for (size_t i = next++; i < candidates.size(); i = next++) work(candidates[i], parts[i]);
      });
    }
    for (std::future<void>& thread : threads) thread.get();
    for (Search& part : parts) {
      std::ranges::move(part.found, std::back_inserter(result_.found));
      for (auto& [reason, names] : part.dropped) {
        std::ranges::move(names, std::back_inserter(result_.dropped[reason]));
      }
    }
  }

  const MergedConfig& config_;
  const Registry& registry_;
  const Hardware& hardware_;
  double expert_spread_;
  Search::Progress progress_;
  mutable std::mutex mutex_;
  mutable int tried_count_ = 0;
  Candidate plain_;
  int64_t samples_;
  int chunks_per_rank_;
  std::array<std::set<int>, Candidate::kAxisNames.size()> degrees_;
  Choices tried_;  // Meshes.
  Search result_;
};

}  // namespace

absl::StatusOr<Search> Search::Run(const MergedConfig& config, const Registry& registry,
                                   const Hardware& hardware, const PlanRequest& request,
                                   const Progress& progress) {
  TESSERA_RETURN_IF_ERROR(config.Locate(CheckIsOpen(config.config().parallelism())));
  TESSERA_ASSIGN_OR_RETURN(const Settings settings, Settings::From(config.config()));
  return Searcher(config, registry, hardware, request, settings, progress).Run();
}

std::vector<const Found*> Search::Selection(size_t count) const {
  std::set<const Found*> chosen;
  for (const auto describe : {&Candidate::DescribeKind, &Candidate::DescribeMesh}) {
    std::set<std::string> seen;
    for (const Found& one : found) {
      if (seen.insert((one.candidate.*describe)()).second && chosen.size() < count)
        chosen.insert(&one);
    }
  }
  return {chosen.begin(), chosen.end()};
}

}  // namespace tessera

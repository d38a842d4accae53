#include "trainer/job/runner.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "autograd/offload.h"
#include "autograd/ops/launch.h"
#include "autograd/random.h"
#include "autograd/recompute.h"
#include "base/arena.h"
#include "base/phase.h"
#include "parallel/agree.h"
#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "parallel/transfer.h"
#include "trainer/job/model_groups.h"
#include "trainer/pipeline/executor.h"

namespace tessera {
namespace {

std::vector<size_t> StagesOf(const StagePlan& plan, int pipeline_rank) {
  std::vector<size_t> stages;
  for (size_t i = 0; i < plan.entries.size(); ++i) {
    if (plan.partition.RankOf(i) == pipeline_rank) stages.push_back(i);
  }
  return stages;
}

std::vector<Tensors> UnitsOf(const StagePlan& plan, const std::vector<size_t>& stages) {
  std::vector<Tensors> units;
  units.reserve(stages.size());
  for (const size_t stage : stages) units.push_back(plan.entries[stage].gathered);
  return units;
}

// Runs a stage, with recomputation or activation offload if its plan says so.
Tensors RunAsPlanned(const StagePlan::Entry& entry,
                     const std::function<Tensors(const Tensors&)>& stage, const Tensors& inputs,
                     OffloadChain& chain) {
  const auto run = [&](const Tensors& x) {
    return entry.recompute ? Recompute(stage, x, entry.stage.parameters, *entry.recompute)
                           : stage(x);
  };
  if (entry.offload) return chain.Run(run, inputs, entry.stage.parameters);
  chain.FreeAll();  // The stage after the blocks, with the loss, is where memory peaks.
  return run(inputs);
}

// One run of a stage, as a function of tensors: it returns the activations and then the loss sums.
// Recomputation calls it again in backward.
struct StageCall {
  Tensors operator()(const Tensors& inputs) {
    *first_running_sample = batch.first_sample;
    Stage::Output output = stage.run(inputs, batch);
    terms.clear();
    for (const auto& [name, sum] : output.loss_sums) {
      TORCH_CHECK(sum.dim() == 0, "Stage ", stage.name, " emits \"", name,
                  "\", which must be a scalar");
      terms.push_back(name);
      output.activations.push_back(sum);
    }
    pictures = std::move(output.pictures);
    tally = std::move(output.tally);
    prediction = std::move(output.prediction);
    return output.activations;
  }

  const Stage& stage;
  MicroBatch batch;
  std::shared_ptr<int64_t> first_running_sample;
  std::vector<std::string> terms;
  Pictures pictures;
  at::Tensor tally;
  at::Tensor prediction;
};

// The peak of the activation memory over a schedule. `bytes` is what each forward saves, by chunk
// and micro-batch.
int64_t PeakActivationBytes(const Actions& actions, Action::Kind frees,
                            const std::map<std::pair<int, int>, int64_t>& bytes) {
  int64_t now = 0;
  int64_t most = 0;
  for (const auto& [kind, chunk, micro_batch] : actions) {
    if (kind == Action::kForward) now += bytes.at({chunk, micro_batch});
    if (kind == frees) now -= bytes.at({chunk, micro_batch});
    most = std::max(most, now);
  }
  return most;
}

// The draw is the same for all samples of a step, so that no rank waits for another's passes.
int64_t RecyclesOf(const Model& model, const MicroBatch& batch, at::Device device) {
  const int64_t most = model.max_recycles();
  if (most == 0 || !model.is_training()) return most;
  if (device.is_meta()) {
    ops::NoteAssumption("The step is assumed to recycle the mean number of times, rounded up.");
    return CeilDiv(most, 2);
  }
  return static_cast<int64_t>(RandomNumber({batch.seed, "recycles", batch.step}) *
                              static_cast<double>(most + 1));
}

DataParallelEngine MakeEngine(const Model& model, const StagePlan& plan,
                              const std::vector<size_t>& stages, World& world, const Layout& layout,
                              DataParallelOptions options) {
  options.is_unsharded = [names = plan.unsharded](const std::string& name) {
    return names.contains(name);
  };
  options.device = world.device();
  for (const size_t stage : stages) options.unit_names.push_back(plan.entries[stage].stage.name);
  const DataParallelGroups groups = DataParallelGroups::Of(world, layout);
  return {model, UnitsOf(plan, stages), groups,
          PlaceParameters(std::move(options), model, plan, world, layout)};
}

}  // namespace

Runner::Runner(std::shared_ptr<Model> model, World& world, const Layout& layout,
               const DataParallelOptions& options, std::optional<StagePlan> plan)
    : model_(std::move(model)),
      plan_(plan ? *std::move(plan)
                 : StagePlan::Create(*model_, {}, layout.pipeline_degree()).value()),
      stages_(StagesOf(plan_, layout.mesh().IndexInGroup(world.rank(), {Layout::kPipeline}))),
      terms_(model_->LossTerms()),
      data_(world.GroupOf("samples", layout.mesh().GroupOf(world.rank(), Layout::DataAxes()),
                          Channel::kForeground)),
      engine_(MakeEngine(*model_, plan_, stages_, world, layout, options)) {
  TORCH_CHECK(!plan_.entries.empty() && !terms_.empty(), "A model needs a stage and a loss term");
}

Runner::Inputs Runner::Prepare(std::vector<MicroBatch> batches) const {
  const at::Tensor counts = Count(batches, /*validates=*/false);
  data_.AllReduce(counts);
  return {std::move(batches), CopyToDevice(Factors(counts), engine_.device()),
          CopyToDevice(counts, engine_.device())};
}

at::Tensor Runner::Backpropagate(const Inputs& inputs) {
  const BackwardOnThisThread on_this_thread;
  model_->train();
  const auto& [batches, factors, counts] = inputs;
  const at::Tensor sums = at::zeros_like(factors);
  const Group& pipeline = engine_.groups().pipeline;
  const bool interleaves = pipeline.size() > 1;
  const bool defers = partition().defers_weights();
  const int count = static_cast<int>(batches.size());
  std::map<std::pair<int, int>, int64_t> bytes;
  Tallies tallies;
  const double samples = clipping_ ? CountSamples(batches) : 0;
  const auto clip = [&] {
    engine_.ClipAndSetAside(clipping_.value().first, samples, clipping_.value().second);
  };
  const auto forward = [&](int chunk, int micro_batch, Tensors activations) {
    if (clipping_ && micro_batch > 0) clip();
    MicroBatch batch = batches[micro_batch];
    Recycle(batch, activations);
    const bool is_last = micro_batch + 1 == count;
    const DataParallelEngine::Pass pass =
        engine_.StartPass({.sync = is_last && !interleaves,
                           .scatter = !clipping_ && (is_last || !partition().reduces_once())});
    const int64_t before = TensorBytes(engine_.device());
    const at::Tensor own = Forward(chunk, batch, pass, activations, &tallies);
    bytes[{chunk, micro_batch}] = TensorBytes(engine_.device()) - before;
    sums.add_(own.detach());
    ChunkOutput output{std::move(activations), (own * factors).sum()};
    if (defers) output.weights = [pass] { pass.RunDeferred(); };
    return output;
  };
  const PipelineSchedule schedule = plan_.partition.ForTraining(count);
  if (interleaves) engine_.BeginInterleaving();
  RunSchedule(schedule, pipeline, engine_.device(), forward);
  if (interleaves) engine_.EndInterleaving();
  if (clipping_) {
    clip();
    engine_.ReduceSetAside();
  }
  UpdateBuffers(tallies);
  activation_bytes_ = PeakActivationBytes(schedule.actions[pipeline.rank()],
                                          defers ? Action::kWeights : Action::kBackward, bytes);
  return Means(sums, counts);
}

absl::StatusOr<Losses> Runner::Evaluate(
    Loader& loader, const std::function<bool()>& should_cancel,
    const std::function<absl::Status(std::vector<MicroBatch>&)>& complete) {
  const at::NoGradGuard no_grad;
  model_->eval();
  const at::Tensor counts = Count({}, /*validates=*/true);
  const at::Tensor sums = at::zeros_like(counts, engine_.device());
  Pictures pictures;
  const int64_t size = loader.source().size();
  for (int64_t position = 0; position < size; position += loader.batch_size()) {
    if (should_cancel && should_cancel()) return absl::CancelledError();
    TESSERA_ASSIGN_OR_RETURN(std::vector<MicroBatch> batches,
                             loader.Read(position, size, /*step=*/0));
    if (complete) TESSERA_RETURN_IF_ERROR(complete(batches));
    counts.add_(Count(batches, /*validates=*/true));
    const auto forward = [&](int chunk, int micro_batch, Tensors activations) {
      MicroBatch batch = batches[micro_batch];
      Recycle(batch, activations);
      sums.add_(Forward(chunk, batch, engine_.StartPass(), activations,
                        /*tallies=*/nullptr,
                        position == 0 && micro_batch == 0 ? &pictures : nullptr));
      return ChunkOutput{std::move(activations)};
    };
    RunSchedule(plan_.partition.ForEvaluation(static_cast<int>(batches.size())),
                engine_.groups().pipeline, engine_.device(), forward);
  }
  data_.AllReduce(counts);
  Losses losses = Interpret(Means(sums, counts).cpu());
  for (auto& [name, picture] : pictures) picture = picture.cpu();
  losses.pictures = MergeTensors(engine_.groups().pipeline, std::move(pictures));
  return losses;
}

Tensors Runner::Predict(const std::vector<MicroBatch>& batches) {
  const at::NoGradGuard no_grad;
  model_->eval();
  Tensors predictions(batches.size());
  const auto forward = [&](int chunk, int micro_batch, Tensors activations) {
    MicroBatch batch = batches[micro_batch];
    Recycle(batch, activations);
    Forward(chunk, batch, engine_.StartPass(), activations, /*tallies=*/nullptr,
            /*pictures=*/nullptr, &predictions[micro_batch]);
    return ChunkOutput{std::move(activations)};
  };
  RunSchedule(plan_.partition.ForEvaluation(static_cast<int>(batches.size())),
              engine_.groups().pipeline, engine_.device(), forward);
  return predictions;
}

// Each term's count in the batches: [terms], in float64 on the CPU, where the batches still are.
at::Tensor Runner::Count(const std::vector<MicroBatch>& batches, bool validates) const {
  std::vector<int64_t> counts(terms_.size());
  for (const MicroBatch& batch : batches) {
    for (size_t i = 0; i < terms_.size(); ++i) {
      if (validates || !terms_[i].only_in_validation) counts[i] += terms_[i].count(batch.tensors);
    }
  }
  return at::tensor(counts).to(at::kDouble);
}

// The samples of the global batch.
double Runner::CountSamples(const std::vector<MicroBatch>& batches) const {
  const at::Tensor count = at::zeros({}, at::kDouble);
  for (const MicroBatch& batch : batches) count.add_(batch.tensors.begin()->second.size(0));
  data_.AllReduce(count);
  return count.item<double>();
}

void Runner::MoveToDevice(MicroBatch& batch) const {
  if (batch.on_host.empty()) batch.on_host = batch.tensors;
  for (auto& [name, tensor] : batch.tensors) tensor = CopyToDevice(tensor, engine_.device());
}

// Runs the passes before the last, and leaves `batch` and `activations` ready for the last.
void Runner::Recycle(MicroBatch& batch, Tensors& activations) const {
  const int64_t recycles = RecyclesOf(*model_, batch, engine_.device());
  if (recycles == 0) return;
  const at::NoGradGuard no_grad;
  const Phase phase("recycling");
  MoveToDevice(batch);
  for (batch.is_last_pass = false; batch.pass < recycles; ++batch.pass) {
    Forward(/*chunk=*/0, batch, engine_.StartPass(), activations, /*tallies=*/nullptr);
  }
  batch.is_last_pass = true;
}

// Runs one pipeline chunk, and replaces `activations` with its outputs. Returns the chunk's sum of
// each loss term: [terms], in float64.
at::Tensor Runner::Forward(int chunk, MicroBatch batch, DataParallelEngine::Pass pass,
                           Tensors& activations, Tallies* tallies, Pictures* pictures,
                           at::Tensor* prediction) const {
  MoveToDevice(batch);
  batch.wants_pictures = pictures != nullptr;
  OffloadChain offloaded;
  Tensors sums(terms_.size(), at::zeros({}, at::device(engine_.device()).dtype(at::kDouble)));
  for (size_t unit = 0; unit < stages_.size(); ++unit) {
    if (plan_.partition.ChunkOf(stages_[unit]) != chunk) continue;
    const StagePlan::Entry& entry = plan_.entries[stages_[unit]];
    const Phase phase(entry.stage.name);
    const auto call = std::make_shared<StageCall>(entry.stage, batch, first_running_sample_);
    const auto run = [call](const Tensors& inputs) { return (*call)(inputs); };
    activations = pass.Run(
        unit, [&](const Tensors& inputs) { return RunAsPlanned(entry, run, inputs, offloaded); },
        activations,
        /*defers=*/entry.stage.is_block && partition().defers_weights());
    for (size_t i = call->terms.size(); i-- > 0; activations.pop_back()) {
      const auto term = std::ranges::find(terms_, call->terms[i], &LossTerm::name);
      TORCH_CHECK(term != terms_.end(), "Stage ", entry.stage.name, " emits \"", call->terms[i],
                  "\", which is none of the model's LossTerms");
      at::Tensor& sum = sums[term - terms_.begin()];
      sum = sum + activations.back();
    }
    if (prediction) *prediction = call->prediction;
    if (pictures) pictures->merge(call->pictures);
    if (tallies == nullptr || !entry.stage.update_buffers) continue;
    at::Tensor& tally = (*tallies)[stages_[unit]];
    tally = tally.defined() ? tally + call->tally : call->tally.to(at::kDouble);
  }
  return at::stack(sums);
}

// One collective sums the tallies of all of this rank's stages.
void Runner::UpdateBuffers(const Tallies& tallies) const {
  if (tallies.empty()) return;
  Tensors flat;
  for (const auto& [stage, tally] : tallies) flat.push_back(tally.flatten());
  const at::Tensor all = at::cat(flat);
  data_.AllReduce(all);
  for (int64_t first = 0; const auto& [stage, tally] : tallies) {
    plan_.entries[stage].stage.update_buffers(all.narrow(0, first, tally.numel()).view_as(tally));
    first += tally.numel();
  }
}

// What each term's sum is multiplied by. A term with nothing to count adds nothing.
at::Tensor Runner::Factors(const at::Tensor& counts) const {
  std::vector<double> weights;
  weights.reserve(terms_.size());
  for (const LossTerm& term : terms_) weights.push_back(term.weight);
  return at::tensor(weights, counts.options()) / counts.clamp_min(1);
}

at::Tensor Runner::Means(const at::Tensor& own_sums, const at::Tensor& counts) const {
  data_.AllReduce(own_sums);
  engine_.groups().pipeline.AllReduce(own_sums);
  const at::Tensor on_device = CopyToDevice(counts, own_sums.device());
  return at::cat({own_sums / on_device.clamp_min(1), on_device});
}

at::Tensor Runner::TotalOf(const at::Tensor& means) const {
  at::Tensor total = at::zeros({}, means.options());
  for (int64_t i = 0; const LossTerm& term : terms_) {
    if (term.weight != 0) total.add_(means[i], term.weight);
    ++i;
  }
  return total;
}

Losses Runner::Interpret(const at::Tensor& means) const {
  Losses losses;
  for (size_t i = 0; i < terms_.size(); ++i) {
    const double mean = means.data_ptr<double>()[i];
    const double weighted = terms_[i].weight * mean;
    losses.total += weighted;
    if (means.data_ptr<double>()[terms_.size() + i] == 0) continue;
    losses.terms[terms_[i].name] = mean;
    if (IsPrimary(terms_[i])) losses.primary = losses.primary.value_or(0) + weighted;
  }
  return losses;
}

}  // namespace tessera

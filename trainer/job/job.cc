#include "trainer/job/job.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/side_copy.h"
#include "base/phase.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/job/job_parts.h"
#include "trainer/job/model_groups.h"
#include "trainer/job/preflight.h"

namespace tessera {
namespace {

// The bytes of the tensors' storages, with their padding. A shared storage counts once.
int64_t BytesBehind(const std::vector<at::Tensor>& tensors) {
  std::set<const c10::StorageImpl*> seen;
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
      bytes += static_cast<int64_t>(tensor.storage().nbytes());
    }
  }
  return bytes;
}

// The CPU's generator uses only the low 32 bits of its seed, so those must depend on all three
// arguments.
uint64_t SeedOfStep(uint64_t seed, int64_t step, int64_t stream) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(absl::StrCat(seed, " ", step, " ", stream)));
}

}  // namespace

absl::StatusOr<Job> Job::Create(const config::Config& config, const Registry& registry,
                                World& world, Purpose purpose, const InitialState& initial) {
  // Must come first: libtorch takes the first NCCL group to span the whole job.
  const Group everyone = world.Everyone();
  absl::StatusOr<Parts> parts = Parts::Create(config, registry, world, purpose, initial);
  TESSERA_RETURN_IF_ERROR(Agree(everyone, parts.status()));
  TESSERA_ASSIGN_OR_RETURN(parts->kernels,
                           CheckKernels(world, parts->settings, parts->layout, *parts->model,
                                        parts->train.get(), parts->validation.All()));
  Job job(*std::move(parts), world, initial.side_files);
  if (initial.stored) TESSERA_RETURN_IF_ERROR(job.Restore(initial, everyone));
  // Casts the weights to the compute dtype before the first step.
  job.engine().UpdateWeights([] {});
  if (job.settings_.loss.dpo_beta && purpose != Purpose::kInfer) {
    TESSERA_RETURN_IF_ERROR(job.SetUpReference(initial, world));
  }
  return job;
}

Job::Job(Parts parts, World& world, const SideFiles& side_files)
    : settings_(parts.settings),
      layout_(std::move(parts.layout)),
      train_(parts.train
                 ? std::make_unique<Loader>(std::move(parts.train), world, layout_, settings_.batch)
                 : nullptr),
      validation_(std::move(parts.validation), world, layout_, settings_.batch, side_files),
      phase_(std::move(parts.phase)),
      schedule_(parts.schedule),
      runner_(std::move(parts.model), world, layout_, settings_.engine, std::move(parts.plan)),
      parameters_(runner_.engine().parameters()),
      optimizer_(MakeOptimizer(parts.optimizers)),
      flops_per_token_(parts.flops_per_token),
      kernels_(std::move(parts.kernels)),
      may_capture_(parts.may_capture),
      random_stream_(layout_.mesh().IndexInGroup(world.rank(), Layout::DataAxes()) *
                         layout_.pipeline_degree() +
                     engine().groups().pipeline.rank()),
      diverged_(at::zeros({}, at::device(world.device()).dtype(at::kBool))) {
  if (settings_.max_sample_grad_norm > 0) {
    runner_.ClipEachSample(settings_.max_sample_grad_norm, settings_.kernels);
  }
  if (train_ && settings_.spikes) spikes_.emplace(*settings_.spikes, world.device());
}

ShardedOptimizer Job::MakeOptimizer(const OptimizerChoice& optimizers) const {
  const std::vector<ShardPlacement> placements = engine().placements();
  const std::vector<at::Tensor> rounded = engine().RoundedWeights();
  std::vector<HeldParameter> held;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const auto optimizer = optimizers.find(parameters_[i].name);
    if (optimizer == optimizers.end()) continue;
    held.push_back({parameters_[i], placements[i], optimizer->second, rounded[i]});
  }
  const ops::OnHost simulated(settings_.engine.cpu_offload);
  return {std::move(held), settings_.update};
}

absl::Status Job::Restore(const InitialState& initial, const Group& everyone) {
  const Shards state = State();
  const auto left = LoadShards(everyone, initial.stored.value(), state, initial.options);
  if (!left.ok()) return BadInput(initial.field, left.status().message(), initial.hint);
  std::map<std::string, const Parameter*> by_name;
  for (const Parameter& parameter : parameters_) {
    by_name[parameter.name] = &parameter;
    if (!parameter.tensor.requires_grad() && initial.from_base.contains(parameter.name)) {
      left_out_.insert(parameter.name);
    }
  }
  std::map<std::string, at::Tensor> fresh;
  for (const auto& [name, region, values] : state) {
    if (!left->contains(name)) continue;
    const bool is_always_new = name.starts_with(kOptimizerPrefix) || IsAdapterFactor(name);
    if ((initial.resumes || !is_always_new) && name != SpikeDetector::kStateName)
      fresh[name] = at::empty({0});
    const Parameter* const parameter = by_name[name];
    if (parameter == nullptr || !parameter->init) continue;
    values.detach().view(-1).copy_(
        parameter->InitialValues(settings_.batch.seed, region.elements, values.device()));
  }
  if (const auto& average = optimizer_.average()) average->Restart(state, *left);
  steps_done_ = initial.steps_done;
  position_ = initial.position;
  skipped_in_a_row_ = initial.skipped_in_a_row;
  const size_t count = MergeTensors(engine().groups().pipeline, std::move(fresh)).size();
  weights_source_ = absl::StrCat(
      initial.description, count == 0 ? "" : absl::StrCat("; ", count, " tensors start afresh"));
  return absl::OkStatus();
}

Shards Job::State() const {
  Shards state = engine().State();
  if (train_) std::ranges::move(optimizer_.StateFor(state), std::back_inserter(state));
  if (spikes_) state.push_back(spikes_->State());
  return state;
}

Shards Job::SavedState() const {
  Shards state = State();
  std::erase_if(state, [this](const Shard& shard) { return left_out_.contains(shard.name); });
  return state;
}

absl::Status Job::SetUpReference(const InitialState& initial, World& world) {
  reference_.emplace(world.Everyone(), initial.reference_margins);
  const auto is_fixed = [](const Parameter& parameter) {
    return IsAdapterFactor(parameter.name) || !parameter.tensor.requires_grad();
  };
  const auto updates_buffers = [](const StagePlan::Entry& entry) {
    return entry.stage.update_buffers != nullptr;
  };
  const bool keeps_reference = !initial.has_trained_adapters &&
                               std::ranges::all_of(ListParameters(runner_.model()), is_fixed) &&
                               std::ranges::none_of(runner_.plan().entries, updates_buffers);
  if (keeps_reference || steps_done_ > 0 || world.device().is_meta()) return absl::OkStatus();
  std::vector<const BatchSource*> parts = validation_.sources().WithLoss();
  if (train_) std::ranges::copy(source().Parts(), std::back_inserter(parts));
  for (const BatchSource* const part : parts) {
    // The loader must not outlive the job's source, so it reads nothing ahead.
    BatchOptions options = settings_.batch;
    options.prefetch = false;
    Loader own({std::shared_ptr<void>(), part}, world, layout_, options);
    TESSERA_RETURN_IF_ERROR(reference_->Add(runner_, own, initial.on_reference_progress));
  }
  return absl::OkStatus();
}

absl::Status Job::Complete(std::vector<MicroBatch>& batches) {
  return reference_ ? reference_->Attach(runner_, batches) : absl::OkStatus();
}

Range Job::BatchAt(int64_t steps_done, int64_t position) const {
  return {position, position + schedule_.BatchSizeAt({steps_done, TokensAt(position)})};
}

int64_t Job::CountTokens(const std::vector<MicroBatch>& batches, Range positions) const {
  const int64_t places = positions.size() * source().tokens_per_sample();
  int64_t padding = 0;
  for (const MicroBatch& batch : batches) {
    const std::optional<int64_t> own = source().CountPadding(batch.tensors);
    if (!own) return places;
    padding += *own;
  }
  const at::Tensor all = at::tensor(padding);
  runner_.data_group().AllReduce(all);
  return places - all.item<int64_t>();
}

double Job::EpochsAt(int64_t position) const {
  return static_cast<double>(phase_.SamplesTakenAt(position)) /
         static_cast<double>(source().size());
}

absl::StatusOr<Job::Step> Job::Backpropagate() {
  const int64_t number = steps_done_ + 1;
  const Range positions = BatchAt(steps_done_, position_);
  TESSERA_ASSIGN_OR_RETURN(std::vector<MicroBatch> batches,
                           train_->Read(positions, BatchAt(number, positions.end), number));
  const int64_t tokens = CountTokens(batches, positions);
  TESSERA_RETURN_IF_ERROR(Complete(batches));
  const bool may_skip = skipped_in_a_row_ < settings_.max_skipped_steps && !diverged_.is_meta();
  const std::vector<at::Tensor> buffers =
      may_skip || spikes_ ? CopyBuffers() : std::vector<at::Tensor>();
  SeedLibtorch(SeedOfStep(settings_.batch.seed, number, random_stream_), engine().device());
  const auto compute = [this](const Runner::Inputs& inputs) {
    const at::Tensor means = runner_.Backpropagate(inputs);
    const Phase phase("gradient norm");
    return at::cat({means, engine().GradientNorm(settings_.kernels).view(1)});
  };
  const Runner::Inputs inputs = runner_.Prepare(batches);
  const bool is_ramping = positions.size() < settings_.batch.global_size;
  const at::Tensor readings =
      may_capture_ && !is_ramping ? graph_.Run(inputs, engine(), compute) : compute(inputs);
  grad_norm_ = readings[-1];
  const at::Tensor is_finite = readings.isfinite().all();
  const bool skips = may_skip && !is_finite.item<bool>();
  skipped_in_a_row_ = skips ? skipped_in_a_row_ + 1 : 0;
  if (skips) {
    RestoreBuffers(buffers);
  } else {
    diverged_ = diverged_ | ~is_finite;
  }
  at::Tensor is_spike = at::zeros_like(diverged_);
  skips_update_ = diverged_;
  if (spikes_ && !skips) {
    const at::Tensor latest = at::stack({runner_.TotalOf(readings), grad_norm_});
    is_spike = spikes_->IsSpike(latest);
    spikes_->Add(latest);
    skips_update_ = diverged_ | is_spike;
    for (size_t i = 0; const at::Tensor& buffer : runner_.model().buffers()) {
      buffer.copy_(at::where(is_spike, buffers.at(i++), buffer));
    }
  }
  return Step{number,
              positions,
              tokens,
              schedule_.RateAt({number, TokensAt(positions.end)}),
              CopyToHost(at::cat({readings, is_spike.view(1).to(at::kDouble)})),
              skips};
}

void Job::Update() {
  const Phase phase("optimizer");
  position_ = BatchAt(steps_done_++, position_).end;
  if (skipped_in_a_row_ == 0) {
    const double rate = schedule_.RateAt({steps_done_, TokensAt(position_)});
    engine().UpdateWeights([&] { optimizer_.Step(rate, grad_norm_, skips_update_); });
  } else {
    engine().DropGradients();
  }
}

absl::StatusOr<Job::Result> Job::Read(const Step& step) const {
  const at::Tensor readings = step.readings.Wait();
  Result result{runner_.Interpret(readings), readings[-2].item<double>(),
                readings[-1].item<bool>()};
  if (step.skipped || (std::isfinite(result.losses.total) && std::isfinite(result.grad_norm))) {
    return result;
  }
  return absl::AbortedError(absl::StrCat(
      "Stopped at step ", step.number, ", where the loss is ", result.losses.total,
      " and the gradient norm is ", result.grad_norm,
      ". A lower optimizer.learning_rate or a warm-up may help, and optimizer.max_skipped_steps (",
      settings_.max_skipped_steps, ") lets so many such steps in a row pass."));
}

std::vector<at::Tensor> Job::CopyBuffers() const {
  std::vector<at::Tensor> copies = runner_.model().buffers();
  for (at::Tensor& buffer : copies) buffer = buffer.clone();
  return copies;
}

void Job::RestoreBuffers(const std::vector<at::Tensor>& copies) const {
  for (size_t i = 0; const at::Tensor& buffer : runner_.model().buffers()) {
    buffer.copy_(copies.at(i++));
  }
}

Job::Snapshot Job::TakeSnapshot() const {
  return {steps_done_, position_, skipped_in_a_row_, optimizer_.steps(), CopyBuffers(), spikes_};
}

void Job::RollBack(const Snapshot& snapshot) {
  engine().DropGradients();  // An exception may have left a stage's weights gathered, too.
  steps_done_ = snapshot.steps_done;
  position_ = snapshot.position;
  skipped_in_a_row_ = snapshot.skipped_in_a_row;
  optimizer_.set_steps(snapshot.optimizer_steps);
  RestoreBuffers(snapshot.buffers);
  spikes_ = snapshot.spikes;
  diverged_ = at::zeros_like(diverged_);
}

absl::StatusOr<Job::Result> Job::Probe(Range positions) {
  TESSERA_ASSIGN_OR_RETURN(std::vector<MicroBatch> batches,
                           train_->Read(positions, {}, steps_done_));
  TESSERA_RETURN_IF_ERROR(Complete(batches));
  const std::vector<at::Tensor> buffers = CopyBuffers();
  Result result{runner_.Interpret(runner_.Backpropagate(runner_.Prepare(batches)).cpu()),
                engine().GradientNorm(settings_.kernels).item<double>()};
  RestoreBuffers(buffers);
  engine().DropGradients();
  return result;
}

std::shared_ptr<void> Job::UseAverage() const {
  const auto swap = [this](void*) {
    if (!optimizer_.average()) return;
    optimizer_.average()->Swap();
    engine().UpdateWeights([] {});
  };
  swap(nullptr);
  return {nullptr, swap};
}

absl::StatusOr<Validation::Result> Job::Validate(const std::function<bool()>& should_cancel) {
  const std::shared_ptr<void> averaged = UseAverage();
  SeedLibtorch(SeedOfStep(settings_.batch.seed, /*step=*/0, random_stream_), engine().device());
  TESSERA_ASSIGN_OR_RETURN(
      Validation::Result result,
      validation_.Run(runner_, should_cancel, std::bind_front(&Job::Complete, this)));
  const double loss = result.losses.total;
  if (std::isfinite(loss)) return result;
  return absl::AbortedError(
      absl::StrCat("The validation loss is ", loss, " after ", steps_done_, " steps."));
}

Job::StateBytes Job::MeasureState() const {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  for (const Parameter& parameter : parameters_) {
    weights.push_back(parameter.tensor);
    gradients.push_back(parameter.tensor.grad());
  }
  return {BytesBehind(weights), BytesBehind(gradients), BytesBehind(optimizer_.StateTensors()),
          runner_.activation_bytes()};
}

int64_t Job::CountParameters(bool only_trainable) const {
  return CountElements(runner_.model(), only_trainable);
}

std::map<std::string, std::string> Job::DataIdentities() const {
  std::map<std::string, std::string> identities;
  if (train_) identities["the training data"] = train_->source().Identity();
  for (const BatchSource* const held_out : validation_.sources().All()) {
    std::string& all = identities["the validation data"];
    absl::StrAppend(&all, all.empty() ? "" : "; ", held_out->Identity());
  }
  return identities;
}

std::string Job::DescribeLayout() const {
  const size_t ranks = layout_.mesh().ranks().size();
  if (ranks == 1) return "1 rank";
  const bool by_sequence = layout_.tensor_degree() > 1 && settings_.sequence_parallel;
  return absl::StrCat(ranks, " ranks as ", layout_.ToString(),
                      by_sequence ? " with sequence parallelism" : "");
}

}  // namespace tessera

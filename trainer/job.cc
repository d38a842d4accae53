#include "trainer/job.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/agree.h"
#include "trainer/report/format.h"

namespace tessera {
namespace {

// Counts each storage once, with its padding.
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

std::string DescribeSource(const BatchSource& source) {
  return absl::StrCat(source.Describe(), ", ", FormatCount(source.size()), " samples of ",
                      source.tokens_per_sample(), " tokens");
}

}  // namespace

// All that can fail through the user's doing. Making it allocates no weights.
struct Job::Parts {
  static absl::StatusOr<Parts> Create(const config::Config& config, const Registry& registry,
                                      World& world, Purpose purpose);

  Settings settings;
  Layout layout;
  std::shared_ptr<Model> model;
  std::unique_ptr<BatchSource> train;
  std::unique_ptr<BatchSource> validation;
};

absl::StatusOr<Job::Parts> Job::Parts::Create(const config::Config& config,
                                              const Registry& registry, World& world,
                                              Purpose purpose) {
  TESSERA_ASSIGN_OR_RETURN(const Settings settings, Settings::From(config));
  const absl::StatusOr<Layout> layout =
      Layout::Create(settings.layout, world.size(), world.num_hosts());
  if (!layout.ok()) {
    return BadInput(layout.status().message(), world.size() == 1 ? " --ranks=N starts more." : "");
  }
  Parts parts{settings, *layout};

  const ModelLayout model_layout{world.GroupAlong(layout->mesh(), {Layout::kTensor}),
                                 settings.sequence_parallel, settings.kernels};
  TESSERA_ASSIGN_OR_RETURN(parts.model, registry.MakeModel(config.model(), model_layout));

  SourceRequest request{
      .data = &config.data(), .seed = config.seed(), .vocab_size = parts.model->vocab_size()};
  if (purpose == Purpose::kTrain) {
    TESSERA_ASSIGN_OR_RETURN(parts.train, registry.MakeSource(request));
    if (!parts.train || parts.train->size() < 1) {
      return BadInput("data has no samples to train on.");
    }
  }
  request.validation = true;
  TESSERA_ASSIGN_OR_RETURN(parts.validation, registry.MakeSource(request));
  if (!parts.validation && purpose == Purpose::kEvaluate) {
    return BadInput("There is nothing to evaluate on. Set data.validation_files.");
  }
  if (!parts.validation && config.validate_every_steps() > 0) {
    return BadInput("validate_every_steps is ", config.validate_every_steps(),
                    ", but there is nothing to validate on. Set data.validation_files.");
  }
  return parts;
}

absl::StatusOr<Job> Job::Create(const config::Config& config, const Registry& registry,
                                World& world, Purpose purpose) {
  const Group everyone = world.Everyone();  // libtorch takes the first NCCL group for the job's.
  absl::StatusOr<Parts> parts = Parts::Create(config, registry, world, purpose);
  TESSERA_RETURN_IF_ERROR(Agree(everyone, parts.status()));
  return Job(*std::move(parts), world);
}

Job::Job(Parts parts, World& world)
    : settings_(parts.settings),
      layout_(std::move(parts.layout)),
      train_(std::move(parts.train)),
      validation_(std::move(parts.validation)),
      runner_(std::move(parts.model), world, layout_, settings_.engine, settings_.batch),
      parameters_(ListParameters(runner_.model())),
      optimizer_(train_ ? parameters_ : std::vector<Parameter>(), settings_.optimizer),
      diverged_(at::zeros({}, at::device(world.device()).dtype(at::kBool))) {}

Job::Step Job::Backpropagate() {
  const at::Tensor means = runner_.Backpropagate(*train_, position_, steps_done_ + 1);
  const cuda::NvtxRange range("gradient norm");
  grad_norm_ = engine().GradientNorm(settings_.kernels);
  const at::Tensor readings = at::cat({means, grad_norm_.view(1)});
  diverged_ = diverged_ | ~readings.isfinite().all();
  return {steps_done_ + 1, Download(readings)};
}

void Job::Update() {
  const cuda::NvtxRange range("optimizer");
  optimizer_.Step(settings_.schedule.RateAt(++steps_done_), grad_norm_, diverged_);
  position_ += settings_.batch.global_size;
}

absl::StatusOr<Job::Result> Job::Read(const Step& step) const {
  const at::Tensor readings = step.readings.Wait();
  Result result{runner_.Interpret(readings), readings[-1].item<double>()};
  if (std::isfinite(result.losses.total) && std::isfinite(result.grad_norm)) return result;
  return absl::AbortedError(
      absl::StrCat("Stopped at step ", step.number, ", where the loss is ", result.losses.total,
                   " and the gradient norm is ", result.grad_norm,
                   ". A lower optimizer.learning_rate, or a warm-up, may help."));
}

absl::StatusOr<double> Job::Validate() {
  const double loss = runner_.Evaluate(*validation_).total;
  if (std::isfinite(loss)) return loss;
  return absl::AbortedError(
      absl::StrCat("The validation loss is ", loss, " after ", steps_done_, " steps."));
}

std::optional<double> Job::FlopsPerStep() const {
  const std::optional<double> flops = runner_.model().FlopsPerSample(train_->tokens_per_sample());
  return flops ? std::optional(*flops * static_cast<double>(settings_.batch.global_size)) : flops;
}

Job::StateBytes Job::MeasureState() const {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  for (const Parameter& parameter : parameters_) {
    weights.push_back(parameter.tensor);
    gradients.push_back(parameter.tensor.grad());
  }
  return {BytesBehind(weights), BytesBehind(gradients), BytesBehind(optimizer_.Moments())};
}

std::string Job::Describe() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) {
    count += c10::multiply_integers(parameter.sharding.whole_shape());
  }
  std::string text =
      absl::StrCat("Model:      ", FormatCount(count), " parameters, computing in ",
                   FormatDtype(settings_.engine.param_dtype.value()), ", reducing in ",
                   FormatDtype(settings_.engine.reduce_dtype.value()));
  if (train_) {
    absl::StrAppend(&text, "\nData:       ", DescribeSource(*train_), ", ",
                    settings_.batch.global_size, " a step");
  }
  if (validation_) absl::StrAppend(&text, "\nValidation: ", DescribeSource(*validation_));
  return text;
}

}  // namespace tessera

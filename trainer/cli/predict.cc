#include <map>
#include <string>
#include <utility>

#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/cli/commands.h"

namespace tessera {

absl::Status Predict(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(Invocation::Loaded loaded, call.Load(Job::Purpose::kInfer));
  Prepared& prepared = loaded.prepared;
  if (!prepared.initial.stored) {
    return BadInput("predict needs weights. Give --out=DIR, or set model.pretrained.");
  }
  const config::Config& config = prepared.config.config();
  TESSERA_RETURN_IF_ERROR(call.registry.CheckPredicts(config.model()));
  // There is one sample at a time, so the ranks that no other degree takes split it.
  if (const config::Parallelism& given = config.parallelism(); !given.axial().has_degree()) {
    TESSERA_ASSIGN_OR_RETURN(const Settings settings, Settings::From(config));
    const absl::StatusOr<Layout> layout =
        settings.layout.Create(call.world.size(), call.world.num_hosts());
    if (!layout.ok()) return prepared.config.Locate(layout.status());
    prepared.config.mutable_config().mutable_parallelism()->mutable_axial()->set_degree(
        layout->mesh().Size(Layout::DataAxes()));
  }
  TESSERA_ASSIGN_OR_RETURN(Job job, CreateJob(prepared.config, call.registry, call.world,
                                              prepared.initial, Job::Purpose::kInfer));
  call.Introduce(job, prepared.facts);
  const auto run = [&](Batch batch) {
    const at::Tensor own = job.runner().Predict(
        {{.tensors = std::move(batch), .seed = config.seed(), .most_samples = 1}})[0];
    // Only the last stage of a pipeline has it.
    std::map<std::string, at::Tensor> found;
    if (own.defined()) found["prediction"] = own.cpu();
    return MergeTensors(job.engine().groups().pipeline, std::move(found)).at("prediction");
  };
  return call.registry.Predict(
      config.model(), {.input = call.line.input.value(),
                       .to = call.line.to.value(),
                       .data = &config.data(),
                       .seed = config.seed(),
                       .everyone = call.world.Everyone(),
                       .run = run,
                       .say = [&](const std::string& line) { call.console.SayLines(line); }});
}

}  // namespace tessera

#include "trainer/data_parallel/data_parallel.h"

#include <ATen/ATen.h>
#include <torch/serialize/output-archive.h>

#include <ostream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "autograd/ops/update.h"
#include "base/files.h"

namespace tessera {
namespace {

std::vector<Tensors> UnitsOf(const torch::nn::Module& module, bool by_child) {
  if (!by_child) return {module.parameters()};
  std::vector<Tensors> units;
  for (const auto& child : module.children()) {
    if (!child->parameters().empty()) units.push_back(child->parameters());
  }
  return units;
}

}  // namespace

DataParallelBase::DataParallelBase(std::shared_ptr<torch::nn::Module> module, bool by_child,
                                   DataParallelGroups groups, const DataParallelOptions& options)
    : module_(std::move(module)),
      param_dtype_(options.param_dtype),
      engine_(*module_, UnitsOf(*module_, by_child), std::move(groups), options) {}

std::vector<at::Tensor> DataParallelBase::parameters() const {
  Tensors tensors;
  for (const Parameter& parameter : ListParameters(*module_)) tensors.push_back(parameter.tensor);
  return tensors;
}

at::Tensor DataParallelBase::ClipGradNorm(double max_norm) const {
  TORCH_CHECK(max_norm > 0, "max_norm is ", max_norm, ", but must be above 0");
  const at::Tensor norm = engine_.GradientNorm();
  const at::Tensor scale = ops::ClipFactor(norm, max_norm);
  for (const at::Tensor& parameter : parameters()) {
    if (parameter.grad().defined()) parameter.grad().mul_(scale.to(parameter.device()));
  }
  return norm;
}

absl::Status DataParallelBase::Save(const std::filesystem::path& file) const {
  const DataParallelGroups& groups = engine_.groups();
  const bool writes =
      groups.shard.rank() == 0 && groups.replicate.rank() == 0 && groups.model.rank() == 0;
  engine_.SyncBuffers();

  std::vector<std::pair<at::Tensor, at::Tensor>> resting;
  const absl::Cleanup restore = [&] {
    for (const auto& [parameter, shard] : resting) parameter.set_data(shard);
  };
  engine_.VisitWhole(DataParallelEngine::Quantity::kWeights,
                     [&](const Parameter& parameter, const at::Tensor& whole) {
                       if (!writes) return;
                       resting.emplace_back(parameter.tensor, parameter.tensor.variable_data());
                       parameter.tensor.set_data(whole.clone());
                     });

  absl::Status status;
  if (writes) {
    torch::serialize::OutputArchive archive;
    module_->save(archive);
    status = WriteFileWhole(file, [&](std::ostream& stream) {
      // Always report success, because libtorch's writer aborts if it sees a failure as it closes.
      // The stream remembers the failure, which is checked at the end.
      archive.save_to([&](const void* bytes, size_t size) {
        stream.write(static_cast<const char*>(bytes), static_cast<std::streamsize>(size));
        return size;
      });
    });
  }
  const at::Tensor failed = at::tensor(status.ok() ? 0 : 1);
  for (const Group& group : {groups.model, groups.replicate, groups.shard}) {
    group.Broadcast(failed, 0);
  }
  if (writes || failed.item<int64_t>() == 0) return status;
  return absl::UnavailableError(
      absl::StrCat("The first rank could not write ", file.string(), "."));
}

DataParallelEngine::Pass DataParallelBase::StartPass() const {
  return engine_.StartPass({.average = true, .skip_unused = true});
}

at::Tensor DataParallelBase::ForwardByChild(torch::nn::SequentialImpl& sequence,
                                            at::Tensor x) const {
  DataParallelEngine::Pass pass = StartPass();
  size_t unit = 0;
  for (torch::nn::AnyModule& child : sequence) {
    const auto body = [&child](const Tensors& inputs) { return Tensors{child.forward(inputs[0])}; };
    x = (child.ptr()->parameters().empty() ? body({x}) : pass.Run(unit++, body, {x}))[0];
  }
  return x;
}

void DataParallelBase::Cast(at::Tensor& input) const {
  if (param_dtype_ && input.defined() && input.is_floating_point()) input = input.to(*param_dtype_);
}

}  // namespace tessera

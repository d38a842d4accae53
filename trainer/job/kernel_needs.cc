#include "trainer/job/kernel_needs.h"

#include <vector>

#include "autograd/ops/gpu.h"
#include "trainer/base/catching.h"
#include "trainer/check/op_check.h"

namespace tessera {
namespace {

bool IsPacked(const BatchSource* source) {
  if (source == nullptr) return false;
  const absl::StatusOr<Batch> shapes = Catching([&] { return source->Read({}); });
  return shapes.ok() && shapes->contains("positions");
}

std::vector<ops::OpUse> OpsOf(const Model& model, bool is_packed) {
  std::vector<ops::OpUse> uses = model.Ops();
  std::erase_if(
      uses, [&](const ops::OpUse& use) { return is_packed && use.op == ops::Op::kLocalAttention; });
  for (const auto& module : model.modules(/*include_self=*/false)) {
    const auto* const own = dynamic_cast<const ShardedModule*>(module.get());
    for (ops::OpUse use : own != nullptr ? own->Ops() : std::vector<ops::OpUse>()) {
      if (use.op == ops::Op::kAttention && is_packed) use.op = ops::Op::kLocalAttention;
      uses.push_back(use);
    }
  }
  return uses;
}

}  // namespace

absl::StatusOr<Facts> CheckKernels(World& world, const Settings& settings, const Layout& layout,
                                   const Model& model, const BatchSource* train,
                                   const BatchSource* validation) {
  if (ops::Gpu::Of(world.device()) == nullptr) return Facts();
  const int parts = layout.mesh().Size(Layout::DataAxes());
  KernelNeeds needs{.uses = {{ops::Op::kRandom}},
                    .device = world.device(),
                    .dtype = settings.engine.param_dtype.value(),
                    .samples = CeilDiv(CeilDiv(settings.batch.global_size, parts),
                                       settings.batch.MicroBatches(parts)),
                    .length = (train != nullptr ? train : validation)->tokens_per_sample(),
                    .recomputes = train == nullptr || settings.stages.recompute_every == 1};
  const auto add = [&](const std::vector<ops::OpUse>& more) {
    needs.uses.insert(needs.uses.end(), more.begin(), more.end());
  };
  if (settings.kernels == Kernels::kFast) {
    if (train != nullptr) add(OpsOf(model, IsPacked(train)));
    if (train != nullptr && !settings.engine.cpu_offload) add({{ops::Op::kAdamW}});
    if (validation != nullptr && (train == nullptr || IsPacked(validation) != IsPacked(train))) {
      add(OpsOf(model, IsPacked(validation)));
    }
  } else if (settings.layers.fp8) {
    add({{ops::Op::kFp8Cast}});
  }
  return SettleForms(world.Everyone(), needs);
}

}  // namespace tessera

#include "trainer/job/shared_routing.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "models/layers/mixture_of_experts.h"
#include "parallel/agree.h"

namespace tessera {

void SharedRouting::Attach(const Runner& runner) {
  for (const auto& module : runner.model().named_modules("", /*include_self=*/false)) {
    auto* const mixture = dynamic_cast<MixtureOfExperts*>(module.value().get());
    if (mixture == nullptr) continue;
    mixture->SetRoutingHook(
        [this, &runner, layer = module.key()](const at::Tensor& own, int64_t first_position) {
          return Route(layer, own, runner.first_running_sample(), first_position);
        });
  }
}

void SharedRouting::Clear() {
  is_recording_ = true;
  recorded_.clear();
}

void SharedRouting::Share(const Group& everyone) {
  std::map<std::string, at::Tensor> choices;
  for (const auto& [layer, by_sample] : recorded_) {
    std::vector<at::Tensor> parts;
    for (const auto& [first_sample, part] : by_sample) parts.push_back(part);
    choices[layer] = at::cat(parts).cpu();
  }
  shared_ = MergeTensors(everyone, std::move(choices));
  is_recording_ = false;
}

at::Tensor SharedRouting::Route(const std::string& layer, const at::Tensor& own,
                                int64_t first_sample, int64_t first_position) {
  if (own.numel() == 0) return own;
  at::Tensor choices;
  if (is_recording_) {
    choices = recorded_[layer].try_emplace(first_sample, own).first->second;
  } else if (shared_.contains(layer)) {
    choices = shared_.at(layer)
                  .slice(0, first_sample, first_sample + own.size(0))
                  .slice(1, first_position, first_position + own.size(1));
  }
  // A user's model may pass the layer an input whose leading dims are not [batch, sequence].
  return choices.defined() && choices.sizes() == own.sizes() ? choices.to(own.device()).contiguous()
                                                             : own;
}

}  // namespace tessera

#include "models/model.h"

#include "absl/strings/str_cat.h"
#include "parallel/status.h"

namespace tessera {

RandomKey MicroBatch::KeyFor(const std::string& site) const {
  return {seed, pass == 0 ? site : absl::StrCat(site, " in pass ", pass), step, step_on_device};
}

Box MicroBatch::BoxOf(const Sharding& sharding) const {
  Box box = sharding.LocalBox();
  box.whole_shape[0] += first_sample;
  box.ranges[0] = {box.ranges[0].begin + first_sample, box.ranges[0].end + first_sample};
  return box;
}

at::Tensor MicroBatch::Dropout(const at::Tensor& x, const Sharding& sharding, double probability,
                               const std::string& site) const {
  return tessera::Dropout(x, probability, KeyFor(site), BoxOf(sharding));
}

absl::Status Model::SetLoss(const LossOptions& options) {
  if (options == LossOptions()) return absl::OkStatus();
  const char* const z_loss =
      options.z_loss_weight > 0 ? "loss.z_loss_weight" : "loss.router_z_loss_weight";
  return BadInput(options.dpo_beta ? "loss.dpo" : z_loss,
                  " is set, but this kind of model has no such loss.");
}

}  // namespace tessera

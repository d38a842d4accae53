#include "models/model.h"

namespace tessera {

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

}  // namespace tessera

#include "models/model.h"

#include "autograd/random.h"

namespace tessera {

at::Tensor MicroBatch::Dropout(const at::Tensor& x, const Sharding& sharding, double probability,
                               const std::string& site) const {
  Box box = sharding.LocalBox();
  box.whole_shape[0] += first_sample;
  box.ranges[0] = {box.ranges[0].begin + first_sample, box.ranges[0].end + first_sample};
  return tessera::Dropout(x, probability, {seed, site, step}, box);
}

}  // namespace tessera

#include "models/layers/shared_dropout.h"

#include <ATen/ATen.h>

namespace tessera {

at::Tensor SharedDropout(const at::Tensor& x, int64_t dim, double probability, const RandomKey& key,
                         Box box) {
  TORCH_CHECK(x.sizes() == at::IntArrayRef(box.Shape()), "Dropout got a tensor of shape ",
              x.sizes(), " for a box of shape ", at::IntArrayRef(box.Shape()));
  if (probability == 0) return x;
  dim = c10::maybe_wrap_dim(dim, x.dim());
  box.whole_shape[dim] = 1;
  box.ranges[dim] = {0, 1};
  return x * Dropout(at::ones(box.Shape(), x.options()), probability, key, box);
}

}  // namespace tessera

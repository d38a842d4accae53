#include "models/layers/norm.h"

#include "autograd/redistribute.h"

namespace tessera {

at::Tensor Norm::forward(const at::Tensor& x) const {
  return forward(x, Sharding(x.sizes().vec()));
}

at::Tensor Norm::forward(const at::Tensor& x, const Sharding& from) const {
  return forward(x, from, from);
}

at::Tensor Norm::forward(const at::Tensor& x, const Sharding& from, const Sharding& to) const {
  CheckReady();
  for (const auto& [group, placement] : from.axes()) {
    TORCH_CHECK(placement != Placement::Split(x.dim() - 1) || group.size() == 1,
                "A norm needs its last dim whole, but group ", group.name(), " splits it");
  }
  return Redistribute(Normalize(x, from), from, to);
}

RmsNorm::RmsNorm(int64_t dim, double epsilon, Kernels kernels)
    : epsilon_(epsilon),
      kernels_(kernels),
      weight_(AddParameter("weight", Sharding({dim}), {.mean = 1})) {}

at::Tensor RmsNorm::Normalize(const at::Tensor& x, const Sharding& sharding) const {
  return ops::RmsNorm(x, AlignWith(weight_, sharding), epsilon_, kernels_);
}

LayerNorm::LayerNorm(int64_t dim, double epsilon)
    : epsilon_(epsilon),
      weight_(AddParameter("weight", Sharding({dim}), {.mean = 1})),
      bias_(AddParameter("bias", Sharding({dim}), {})) {}

at::Tensor LayerNorm::Normalize(const at::Tensor& x, const Sharding& sharding) const {
  const at::Tensor weight = AlignWith(weight_, sharding);
  return ops::LayerNorm(x, weight, AlignWith(bias_, sharding), epsilon_);
}

}  // namespace tessera

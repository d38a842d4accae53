#include "trainer/optimizer/held_parameter.h"

#include <ATen/ATen.h>

#include "absl/strings/str_cat.h"
#include "autograd/random.h"

namespace tessera {

at::Tensor HeldParameter::RoundState(const at::Tensor& values, const std::string& name,
                                     int64_t step, Range elements) const {
  // bfloat16 is the upper half of a float32. Random bits in the lower half carry into it with a
  // probability that equals the part that is cut off.
  constexpr int kLowerHalf = 1 << 16;
  const RandomKey key{seed, absl::StrCat(name, "/", parameter.name), static_cast<uint64_t>(step)};
  const int64_t first = placement.ElementsOf(placement.groups.shard.rank()).begin;
  const at::Tensor noise =
      RandomUniform(key, parameter.sharding.LocalBox(),
                    {first + elements.begin, first + elements.end}, values.device());
  return noise.mul_(kLowerHalf)
      .to(at::kInt)
      .view(values.sizes())
      .add_(values.to(at::kFloat).view(at::kInt))
      .bitwise_and_(-kLowerHalf)
      .view(at::kFloat)
      .to(at::kBFloat16);
}

}  // namespace tessera

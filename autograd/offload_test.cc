#include "autograd/offload.h"

#include <ATen/ATen.h>

#include <vector>

#include "autograd/recompute.h"
#include "autograd/saved_tensors.h"
#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

TEST(OffloadTest, ActivationsLeaveTheDeviceAndGradientsStayTheSame) {
  EnableSavedTensorHooks();
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const at::Tensor weight = Distinct({3, 3}).to(fake_gpu::Device()).requires_grad_();
  const auto block = [&](const Tensors& in) {
    const at::Tensor hidden = in[0].mm(weight.t());
    activations = {in[0].storage().getWeakStorageImpl(), hidden.storage().getWeakStorageImpl()};
    return Tensors{hidden.sin() * hidden.cos()};
  };
  const auto gradient = [&](bool leaves, const auto& run) {
    const at::Tensor loss = run(Tensors{Distinct({2, 3}, 1).to(fake_gpu::Device())})[0].sum();
    for (const auto& activation : activations) EXPECT_EQ(activation.expired(), leaves);
    loss.backward();
    return std::exchange(weight.mutable_grad(), {}).cpu();
  };
  const at::Tensor wanted = gradient(false, block);
  EXPECT_TRUE(
      Equal(gradient(true, [&](const Tensors& x) { return Offload(block, x, {weight}); }), wanted));
  for (const bool reentrant : {false, true}) {
    const auto recomputed = [&](const Tensors& x) {
      return Recompute(block, x, {weight}, {reentrant});
    };
    EXPECT_TRUE(
        Equal(gradient(true, [&](const Tensors& x) { return Offload(recomputed, x, {weight}); }),
              wanted));
  }
}

TEST(OffloadTest, ASavedTensorKeepsItsStrides) {
  EnableSavedTensorHooks();
  const at::Tensor saved = Distinct({3, 8}).slice(1, 1, 6).expand({2, 3, 5});
  const auto block = [&](const Tensors& in) {
    return Differentiable("Probe", in, in, {saved}, [&](const Backward& back) {
      EXPECT_FALSE(back.saved[0].is_alias_of(saved));
      EXPECT_EQ(back.saved[0].strides(), saved.strides());
      return Tensors{back.saved[0].sum()};
    });
  };
  const at::Tensor x = Values({1})[0].requires_grad_();
  Offload(block, {x}, {})[0].backward();
  EXPECT_TRUE(Near(x.grad(), saved.sum()));
}

TEST(OffloadTest, APartOfAWiderTensorLeavesTheRestBehind) {
  EnableSavedTensorHooks();
  const Tensors halves = Distinct({5, 16}).chunk(2, 1);
  const auto block = [&](const Tensors& in) {
    return Differentiable("Probe", in, in, halves, [&](const Backward& back) {
      for (size_t i = 0; i < halves.size(); ++i) {
        EXPECT_TRUE(Equal(back.saved[i], halves[i]));
        EXPECT_EQ(back.saved[i].storage().nbytes(), halves[i].nbytes());
      }
      return back.grads;
    });
  };
  const at::Tensor x = Values({1})[0].requires_grad_();
  Offload(block, {x}, {})[0].backward();
  EXPECT_TRUE(x.grad().defined());
}

}  // namespace
}  // namespace tessera

// A user's own module and loop, stopped and resumed.
#include "trainer/checkpoint/torch_optimizer.h"

#include <torch/torch.h>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/checkpoint/checkpoints.h"
#include "trainer/data_parallel/data_parallel.h"

namespace tessera {
namespace {

namespace optim = torch::optim;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;

torch::nn::Sequential Net() {
  torch::nn::Sequential net(torch::nn::Linear(3, 5), torch::nn::Tanh(), torch::nn::Linear(5, 1));
  net->to(at::kDouble);
  for (int seed = 0; const at::Tensor& parameter : net->parameters()) {
    parameter.set_data(Distinct(parameter.sizes(), ++seed));
  }
  net->register_buffer("calls", at::zeros({}, at::kLong));
  return net;
}

// Goes on to step `last`, from whatever the folder has.
void Train(const std::string& folder, int ranks, DataParallelKind kind, const MakeOptimizer& make,
           int64_t last) {
  RunOnRanks(ranks, [&](World& world) {
    DataParallel model(
        Net(), DataParallelGroups::Of(world, Layout::Create({.data = kind}, ranks).value()));
    const std::unique_ptr<optim::Optimizer> optimizer = make(model.parameters());
    Checkpoints checkpoints = Checkpoints::Open(world, folder).value();
    const std::optional<Checkpoint> newest = checkpoints.Newest().value();
    if (newest) EXPECT_THAT(LoadWithOptimizer(*newest, model.State(), *optimizer), IsOk());
    for (int64_t step = newest ? newest->notes().step + 1 : 1; step <= last; ++step) {
      optimizer->zero_grad();
      model->buffers()[0].add_(1);
      model.forward(world.Everyone().LocalSlice(Distinct({12, 3}, static_cast<int>(step)), 0))
          .square()
          .mean()
          .backward();
      optimizer->step();
      EXPECT_THAT(checkpoints.StartSave(WithOptimizer(model.State(), *optimizer), {step}), IsOk());
    }
    EXPECT_THAT(checkpoints.Wait(), IsOk());
  });
}

// Into a plain module.
at::Tensor WeightsOf(const std::string& folder) {
  const torch::nn::Sequential net = Net();
  EXPECT_THAT(Checkpoint::Find({}, folder)
                  ->value()
                  .Load(StateOf(*net), {{.pattern = "optimizer/*", .skip = true}}),
              IsOk());
  EXPECT_EQ(net->buffers()[0].item<int>(), 4);
  return torch::nn::utils::parameters_to_vector(net->parameters());
}

class TorchOptimizerTest : public InTempFolder {};

TEST_F(TorchOptimizerTest, EachResumesExactlyAndOnAnotherLayoutToRounding) {
  const std::vector<MakeOptimizer> makers = {
      [](const Tensors& w) {
        return std::make_unique<optim::SGD>(w, optim::SGDOptions(0.1).momentum(0.9));
      },
      [](const Tensors& w) {
        return std::make_unique<optim::Adam>(w, optim::AdamOptions(0.1).amsgrad(true));
      },
      [](const Tensors& w) { return std::make_unique<optim::AdamW>(w, 0.1); },
      [](const Tensors& w) {
        return std::make_unique<optim::RMSprop>(
            w, optim::RMSpropOptions(0.01).momentum(0.5).centered(true));
      },
      [](const Tensors& w) {
        return std::make_unique<optim::Adagrad>(w, optim::AdagradOptions(0.1).lr_decay(0.5));
      }};
  for (const MakeOptimizer& make : makers) {
    for (const char* const folder : {"unbroken", "same", "other"}) {
      std::filesystem::remove_all(folder);
    }
    Train("unbroken", 4, DataParallelKind::kFsdp, make, 4);
    Train("same", 4, DataParallelKind::kFsdp, make, 2);
    std::filesystem::copy("same", "other", std::filesystem::copy_options::recursive);
    Train("same", 4, DataParallelKind::kFsdp, make, 4);
    Train("other", 3, DataParallelKind::kDdp, make, 3);
    Train("other", 1, DataParallelKind::kFsdp, make, 4);
    EXPECT_TRUE(Equal(WeightsOf("same"), WeightsOf("unbroken")));
    EXPECT_TRUE(Near(WeightsOf("other"), WeightsOf("unbroken"), 1e-10));
  }
}

TEST_F(TorchOptimizerTest, AnUnknownOptimizerOrAnotherOnesStateIsRefused) {
  const torch::nn::Sequential net = Net();
  EXPECT_THAT(ErrorOf([&] { WithOptimizer(StateOf(*net), optim::LBFGS(net->parameters())); }),
              testing::HasSubstr("Only the state of SGD"));
  Train(
      "run", 1, DataParallelKind::kDdp,
      [](const Tensors& w) { return std::make_unique<optim::Adam>(w); }, 1);
  optim::SGD other(net->parameters(), 0.1);
  EXPECT_THAT(LoadWithOptimizer(Checkpoint::Find({}, "run")->value(), StateOf(*net), other),
              IsBadInput("Extra:\n  optimizer/exp_avg/0.bias"));
}

}  // namespace
}  // namespace tessera

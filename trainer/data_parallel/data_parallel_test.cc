#include "trainer/data_parallel/data_parallel.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <filesystem>
#include <string>

#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

namespace nn = torch::nn;
using testing::HasSubstr;

constexpr int kRanks = 4;
constexpr double kMaxNorm = 0.05;  // Every step is clipped.

template <typename Net>
Net Seeded(Net net, int seed = 0) {
  const at::NoGradGuard no_grad;
  net->to(at::kDouble, /*non_blocking=*/false);
  for (const at::Tensor& parameter : net->parameters()) {
    parameter.copy_(Distinct(parameter.sizes(), ++seed) / 4);
  }
  return net;
}

nn::Sequential ConvNet(int seed = 0) {
  return Seeded(nn::Sequential(nn::Conv2d(2, 5, 3), nn::BatchNorm2d(5),
                               nn::ReLU(nn::ReLUOptions(/*inplace=*/true)), nn::Flatten(),
                               nn::Linear(5 * 3 * 3, 3)),
                seed);
}

at::Tensor Images(int step, int rank) { return Distinct({6, 2, 5, 5}, 100 + kRanks * step + rank); }

at::Tensor Loss(const at::Tensor& logits) {
  return nn::functional::cross_entropy(logits, at::arange(logits.size(0)) % 3);
}

std::filesystem::path TemporaryFile() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  return std::filesystem::path(testing::TempDir()) /
         absl::StrCat(std::filesystem::path(test.name()).parent_path().string(), ".pt");
}

// What PyTorch's DDP computes: the mean of the ranks' gradients, with the first rank's buffers.
double SerialStep(nn::Sequential& net, torch::optim::Optimizer& optimizer, int step) {
  optimizer.zero_grad();
  (Loss(net->forward(Images(step, 0))) / kRanks).backward();
  Tensors first;
  for (const at::Tensor& buffer : net->buffers()) first.push_back(buffer.clone());
  for (int rank = 1; rank < kRanks; ++rank) {
    (Loss(net->forward(Images(step, rank))) / kRanks).backward();
  }
  for (size_t i = 0; i < first.size(); ++i) net->buffers()[i].copy_(first[i]);
  const double norm = nn::utils::clip_grad_norm_(net->parameters(), kMaxNorm);
  optimizer.step();
  return norm;
}

// DDP, HSDP and FSDP, by the shard degree.
class DataParallelTest : public testing::TestWithParam<int> {
 protected:
  static void OnRanks(const std::function<void(int rank, const DataParallelGroups&)>& body) {
    RunOnRanks(kRanks, [&](World& world) {
      const LayoutOptions options{.data = DataParallelKind::kHsdp, .shard_degree = GetParam()};
      body(world.rank(), DataParallelGroups::Of(world, Layout::Create(options, kRanks).value()));
    });
  }

  template <typename Optimizer, typename Options>
  static void ExpectSerialTraining(const Options& options, double tolerance) {
    const std::filesystem::path file = TemporaryFile();
    OnRanks([&](int rank, const DataParallelGroups& groups) {
      nn::Sequential serial = ConvNet();
      Optimizer serial_optimizer(serial->parameters(), options);
      DataParallel model(ConvNet(/*seed=*/10 * rank), groups);
      Optimizer optimizer(model.parameters(), options);
      for (int step = 0; step < 4; ++step) {
        optimizer.zero_grad();
        Loss(model.forward(Images(step, rank))).backward();
        const auto norm = model.ClipGradNorm(kMaxNorm).template item<double>();
        optimizer.step();
        EXPECT_GT(norm, kMaxNorm);
        EXPECT_NEAR(norm, SerialStep(serial, serial_optimizer, step), tolerance);
      }

      ASSERT_TRUE(model.Save(file).ok());
      nn::Sequential loaded = ConvNet(/*seed=*/99);
      torch::load(loaded, file);
      for (const auto& item : serial->named_parameters()) {
        EXPECT_TRUE(Near(loaded->named_parameters()[item.key()], *item, tolerance)) << item.key();
      }
      for (const auto& item : serial->named_buffers()) {
        EXPECT_TRUE(Near(loaded->named_buffers()[item.key()], *item, tolerance)) << item.key();
      }

      model->eval();
      serial->eval();
      const at::NoGradGuard no_grad;
      EXPECT_TRUE(
          Near(model.forward(Images(9, rank)), serial->forward(Images(9, rank)), tolerance));
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Shards, DataParallelTest, testing::Values(1, 2, 4));

TEST_P(DataParallelTest, TrainsAConvNetWithBatchNormAndSgd) {
  ExpectSerialTraining<torch::optim::SGD>(
      torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01), 1e-12);
}

TEST_P(DataParallelTest, WorksWithTheOtherOptimizers) {
  // Their epsilon is large, because BatchNorm leaves only rounding in the bias gradient before it.
  ExpectSerialTraining<torch::optim::Adam>(torch::optim::AdamOptions(0.01).eps(1e-4).amsgrad(true),
                                           1e-10);
  ExpectSerialTraining<torch::optim::AdamW>(torch::optim::AdamWOptions(0.01).eps(1e-4), 1e-10);
  ExpectSerialTraining<torch::optim::RMSprop>(torch::optim::RMSpropOptions(0.001).eps(1e-4), 1e-10);
  ExpectSerialTraining<torch::optim::Adagrad>(torch::optim::AdagradOptions(0.01).eps(1e-4), 1e-10);
}

TEST_P(DataParallelTest, ComputesInBFloat16AroundBatchNorm) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    nn::Sequential serial = ConvNet();
    for (int other = 0; other < kRanks; ++other) {
      (Loss(serial->forward(Images(0, other))) / kRanks).backward();
    }
    const double expected = nn::utils::clip_grad_norm_(serial->parameters(), 1);

    nn::Sequential net = ConvNet();
    for (const at::Tensor& tensor : net->parameters()) tensor.set_data(tensor.to(at::kFloat));
    for (const at::Tensor& tensor : net->buffers()) tensor.set_data(tensor.to(at::kFloat));
    DataParallel model(net, groups, {.param_dtype = at::kBFloat16});
    const at::Tensor logits = model.forward(Images(0, rank));
    EXPECT_EQ(logits.scalar_type(), at::kBFloat16);
    Loss(logits.to(at::kFloat)).backward();
    EXPECT_NEAR(model.ClipGradNorm(1).item<double>(), expected, 0.03 * expected);
    for (const at::Tensor& parameter : model.parameters()) {
      EXPECT_EQ(parameter.grad().scalar_type(), at::kFloat);
    }
  });
}

TEST_P(DataParallelTest, TakesAnUnmodifiedModuleThatReturnsTuples) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    const auto loss = [](auto& net, int of_rank) {
      const auto [outputs, state] = net.forward(Distinct({5, 2, 3}, of_rank));
      return outputs.square().sum() + std::get<1>(state).sum();
    };
    nn::LSTM serial = Seeded(nn::LSTM(3, 4));
    for (int other = 0; other < kRanks; ++other) (loss(*serial, other) / kRanks).backward();
    torch::optim::SGD(serial->parameters(), 0.1).step();

    DataParallel model(Seeded(nn::LSTM(3, 4)), groups);
    loss(model, rank).backward();
    torch::optim::SGD(model.parameters(), 0.1).step();
    EXPECT_TRUE(Near(loss(model, rank), loss(*serial, rank)));
  });
}

TEST(FsdpTest, MovesTheShardsAndTheBuffersToTheDevice) {
  const auto make = [] {
    return Seeded(nn::Sequential(nn::Linear(4, 30), nn::BatchNorm1d(30), nn::Linear(30, 3)));
  };
  nn::Sequential serial = make();
  const at::Tensor x = Distinct({6, 4});
  serial->forward(x).square().sum().backward();
  const double expected = nn::utils::clip_grad_norm_(serial->parameters(), 1);

  std::vector<nn::Sequential> nets = {make(), make()};
  const auto body = [&](World& world) {
    // Ranks that are threads would otherwise share the device's one autograd thread.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    DataParallel model(nets[world.rank()], {.shard = world.Everyone()}, {.device = world.device()});
    model.forward(x.to(world.device())).square().sum().backward();
    EXPECT_NEAR(model.ClipGradNorm(1).item<double>(), expected, 1e-12);
    for (const at::Tensor& buffer : model->buffers()) EXPECT_EQ(buffer.device(), world.device());
  };
  RunOnRanks(2, kChecked, body, /*host_of=*/nullptr, {fake_gpu::Device()});
}

TEST(DdpTest, WorksWithLbfgs) {
  const auto fit = [](const std::vector<at::Tensor>& parameters,
                      const std::function<at::Tensor()>& loss, const Group& group) {
    torch::optim::LBFGS optimizer(
        parameters, torch::optim::LBFGSOptions().max_iter(4).line_search_fn("strong_wolfe"));
    optimizer.step([&] {
      optimizer.zero_grad();
      const at::Tensor own = loss();
      own.backward();
      at::Tensor mean = own.detach() / group.size();
      group.AllReduce(mean);
      return mean;
    });
  };
  RunOnRanks(2, [&](World& world) {
    const at::Tensor x = Distinct({2, 6, 4});
    nn::Linear serial = Seeded(nn::Linear(4, 3));
    fit(
        serial->parameters(), [&] { return (Loss(serial(x[0])) + Loss(serial(x[1]))) / 2; },
        Group());
    DataParallel model(Seeded(nn::Linear(4, 3)), {.replicate = world.Everyone()});
    fit(model.parameters(), [&] { return Loss(model.forward(x[world.rank()])); }, world.Everyone());
    EXPECT_TRUE(Near(model->weight, serial->weight, 1e-10));
  });
}

TEST_P(DataParallelTest, AFailedSaveIsAnErrorOnEveryRankAndHarmsNothing) {
  const std::filesystem::path file = TemporaryFile() / "no such folder" / "net.pt";
  OnRanks([&](int, const DataParallelGroups& groups) {
    DataParallel model(ConvNet(), groups);
    EXPECT_THAT(model.Save(file).message(), HasSubstr(file.string()));
    EXPECT_TRUE(Near(model.forward(Images(0, 0)), ConvNet()->forward(Images(0, 0))));
  });
}

}  // namespace
}  // namespace tessera

// A Runner over a pipeline, on models small enough to work out on paper.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/ranks.h"
#include "trainer/job/comparison.h"
#include "trainer/job/runner.h"

namespace tessera {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Kind = PipelineOptions::Schedule;

// Sample i is i + 1, or with `ones` 1.
class Numbers final : public BatchSource {
 public:
  Numbers(int64_t size, bool ones) : size_(size), ones_(ones) {}

  int64_t size() const override { return size_; }
  absl::StatusOr<Batch> Read(Range positions) const override {
    return Batch{
        {"x", at::arange(positions.begin, positions.end, at::kDouble) * (ones_ ? 0 : 1) + 1}};
  }
  int64_t tokens_per_sample() const override { return 1; }
  std::string Describe() const override { return "numbers"; }

 private:
  int64_t size_;
  bool ones_;
};

// Each stage multiplies by a weight, and stages with equal ones share it. The loss is the mean of
// the results. Beside them go a tensor that is undefined, and one of integers.
class Product final : public Model {
 public:
  explicit Product(std::vector<int> factors) : factors_(std::move(factors)) {
    for (const int factor : std::set(factors_.begin(), factors_.end())) {
      weights_[factor] =
          AddParameter("w" + std::to_string(factor), Sharding({1}), {.mean = 1.0 * factor});
    }
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages;
    for (const int factor : factors_) {
      const bool is_last = stages.size() + 1 == factors_.size();
      const auto run = [=, this](const Tensors& in, const MicroBatch& batch) {
        const at::Tensor x = (in.empty() ? batch.tensors.at("x") : in[0]) + 0;
        Note(x);
        const at::Tensor y = x * weights_[factor];
        const at::Tensor hops = in.empty() ? at::ones({}, at::kInt) : in[2] + 1;
        if (!is_last) return Stage::Output{{y, {}, hops}};
        EXPECT_EQ(hops.item<int>(), factors_.size());
        if (calls_.defined()) calls_.add_(1);
        return Stage::Output{{}, {{"result", y.sum()}}, {{"last", y.detach().view({1, -1})}}};
      };
      stages.push_back({"stage" + std::to_string(stages.size()), {weights_[factor]}, run, true});
    }
    if (lists_buffer_) stages.back().buffers = {calls_};
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override {
    return {{"result", 1, [](const Batch& batch) { return batch.at("x").size(0); }}};
  }

  void AddBuffer(bool is_listed) {
    calls_ = register_buffer("calls", at::zeros({}, at::kLong));
    lists_buffer_ = is_listed;
  }
  size_t max_alive() const { return max_alive_; }

 private:
  // Only backward keeps it.
  void Note(const at::Tensor& saved) {
    std::erase_if(saved_, [](const auto& storage) { return storage.expired(); });
    saved_.push_back(saved.storage().getWeakStorageImpl());
    max_alive_ = std::max(max_alive_, saved_.size());
  }

  std::vector<int> factors_;
  std::map<int, at::Tensor> weights_;
  at::Tensor calls_;
  bool lists_buffer_ = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> saved_;
  size_t max_alive_ = 0;
};

// After one backpropagation, in micro-batches of one sample.
struct Stepped {
  Stepped(World& world, const std::shared_ptr<Product>& model, int degree, const Numbers& data,
          const PipelineOptions& options = {})
      : layout(Layout::Create({.pipeline_degree = degree}, world.size()).value()),
        runner(model, world, layout, {.param_dtype = at::kDouble},
               StagePlan::Create(*model, {.pipeline = options}, degree).value()),
        loader(std::make_shared<Numbers>(data), world, layout, {data.size(), 1}),
        loss(runner
                 .Interpret(
                     runner.Backpropagate(runner.Prepare(loader.Read(0, data.size(), 1).value())))
                 .total) {}

  std::vector<double> Gradients() const {
    std::vector<double> values;
    for (const auto& [name, whole] :
         CollectWhole(runner.engine(), DataParallelEngine::Quantity::kGradients)) {
      values.push_back(whole.item<double>());
    }
    return values;
  }
  double Norm() const { return runner.engine().GradientNorm().item<double>(); }

  Layout layout;
  Runner runner;
  Loader loader;
  double loss;
};

std::shared_ptr<Product> Of(std::vector<int> factors) {
  return std::make_shared<Product>(std::move(factors));
}

auto Are(const std::vector<double>& values) {
  return testing::Pointwise(testing::DoubleNear(1e-12), values);
}

TEST(PipelineTest, EveryScheduleTakesAnyNumberOfMicroBatches) {
  RunOnRanks(3, [](World& world) {
    for (const int64_t count : {1, 2, 3, 5}) {
      for (const Kind kind : {Kind::kGPipe, Kind::kOneForwardOneBackward}) {
        const Stepped step(world, Of({2, 3, 4}), 3, {count, true}, {kind});
        EXPECT_DOUBLE_EQ(step.loss, 24);
        EXPECT_THAT(step.Gradients(), Are({12, 8, 6}));
      }
      const Stepped interleaved(world, Of({2, 3, 4, 1, 5, 6}), 3, {count, true},
                                {.chunks_per_rank = 2});
      EXPECT_THAT(interleaved.Gradients(), Are({720, 360, 240, 180, 144, 120}));
    }
  });
}

TEST(PipelineTest, GradientsAreThoseOfTheMeanOverMicroBatchesAndRanks) {
  for (const int ranks : {2, 4}) {
    RunOnRanks(ranks, [](World& world) {
      EXPECT_THAT(Stepped(world, Of({1, 2}), 2, {4, false}).Gradients(), Are({5, 2.5}));
    });
  }
}

TEST(PipelineTest, TheNormCoversAllStages) {
  RunOnRanks(4, [](World& world) {
    EXPECT_DOUBLE_EQ(Stepped(world, Of({4, 3}), 2, {2, true}).Norm(), 5);
  });
}

TEST(PipelineTest, ATiedWeightGetsBothStagesGradientsAndCountsOnce) {
  RunOnRanks(2, [](World& world) {
    const auto model = Of({3, 3});
    EXPECT_DOUBLE_EQ(Stepped(world, model, 2, {1, true}).Norm(), 6);
    EXPECT_EQ(model->parameters()[0].item<double>(), 3);
    EXPECT_EQ(model->parameters()[0].grad().item<double>(), 6);
  });
}

TEST(PipelineTest, OneForwardOneBackwardHoldsNoMoreMicroBatchesThanThereAreStages) {
  RunOnRanks(2, [](World& world) {
    for (const auto& [kind, most] :
         {std::pair{Kind::kGPipe, 8}, {Kind::kOneForwardOneBackward, 2 - world.rank()}}) {
      const auto model = Of({2, 3});
      const Stepped step(world, model, 2, {8, true}, {kind});
      EXPECT_EQ(model->max_alive(), most);
    }
  });
}

TEST(PipelineTest, ARankHoldsOnlyItsStagesWeightsAndBuffers) {
  RunOnRanks(2, [](World& world) {
    const auto model = Of({2, 3, 4});
    model->AddBuffer(/*is_listed=*/true);
    const Stepped step(world, model, 2, {2, true}, {.split_before = {"stage1"}});
    std::vector<std::string> names;
    for (const Shard& shard : step.runner.engine().State()) names.push_back(shard.name);
    EXPECT_EQ(names, (world.rank() == 0 ? std::vector<std::string>{"w2"}
                                        : std::vector<std::string>{"calls", "w3", "w4"}));
  });
  const auto model = Of({2, 3});
  model->AddBuffer(/*is_listed=*/false);
  EXPECT_THAT(StagePlan::Create(*model, {}, 2).status().message(), HasSubstr("the buffer calls"));
}

TEST(PipelineTest, EvaluationBringsTheLastStagesLossAndPicturesToTheFirst) {
  RunOnRanks(2, [](World& world) {
    Stepped step(world, Of({2, 3, 4, 5}), 2, {3, false}, {.chunks_per_rank = 2});
    const Losses losses = step.runner.Evaluate(step.loader).value();
    EXPECT_EQ(losses.total, 240);
    EXPECT_EQ(losses.pictures.at("last").item<double>(), 120);
  });
}

TEST(PipelineTest, RanksThatShareASampleReadTheSameOnes) {
  RunOnRanks(8, [](World& world) {
    const Layout layout = Layout::Create({.tensor_degree = 2, .pipeline_degree = 2}, 8).value();
    const auto batches =
        Loader(std::make_shared<Numbers>(4, false), world, layout, {4}).Read(0, 4, 1);
    EXPECT_TRUE(Equal(batches->at(0).tensors.at("x"),
                      world.rank() % 4 < 2 ? Values({1, 2}) : Values({3, 4})));
  });
}

TEST(PipelineTest, AStageWithoutParametersIsOnTheRanksDevice) {
  RunOnRanks(2, kUnchecked,
             [](World& world) {
               const DataParallelEngine engine(torch::nn::Module(), {{}}, {},
                                               {.device = world.device()});
               EXPECT_EQ(engine.device(), fake_gpu::Device());
             },
             nullptr, {fake_gpu::Device()});
}

TEST(PipelineTest, BlocksThatAreLeftOverGoToTheFirstChunks) {
  std::vector<Stage> stages = Of({1, 2, 3, 4, 5, 6, 7})->Stages();
  stages.front().is_block = stages.back().is_block = false;
  const auto chunks = [&](int ranks) {
    const Partition partition = Partition::Create(stages, {}, ranks).value();
    std::vector<int> found(stages.size());
    for (size_t i = 0; i < stages.size(); ++i) found[i] = partition.ChunkOf(i);
    return found;
  };
  EXPECT_THAT(chunks(3), ElementsAre(0, 0, 0, 1, 1, 2, 2));
  EXPECT_THAT(chunks(6), ElementsAre(0, 0, 1, 2, 3, 4, 5));
}

}  // namespace
}  // namespace tessera

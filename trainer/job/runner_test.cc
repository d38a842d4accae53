#include "trainer/job/runner.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <utility>

#include "tests/support/ranks.h"
#include "trainer/job/comparison.h"

namespace tessera {
namespace {

using testing::ElementsAre;

// Each sample is a row of values, of which the negative ones are masked.
class Rows final : public BatchSource {
 public:
  explicit Rows(at::Tensor rows) : rows_(std::move(rows)) {}

  int64_t size() const override { return rows_.size(0); }
  absl::StatusOr<Batch> Read(Range positions) const override {
    return Batch{{"x", rows_.slice(0, positions.begin, positions.end)}};
  }
  int64_t tokens_per_sample() const override { return rows_.size(1); }
  std::string Describe() const override { return "rows"; }

 private:
  at::Tensor rows_;
};

// With w = 1. Its first stage emits w * x of the live values, and its second w * w for each sample.
class Scale final : public Model {
 public:
  std::vector<Stage> Stages() override {
    const auto first = [this](const Tensors&, const MicroBatch& batch) {
      seen.push_back(batch.tensors.at("x").size(0));
      return Stage::Output{{w_ * 1}, {{"value", (w_ * batch.tensors.at("x").clamp_min(0)).sum()}}};
    };
    const auto second = [](const Tensors& w, const MicroBatch& batch) {
      return Stage::Output{{}, {{"square", w[0].square().sum() * batch.tensors.at("x").size(0)}}};
    };
    return {{"first", {w_}, first}, {"second", {}, second}};
  }

  std::vector<LossTerm> LossTerms() const override {
    return {
        {"value", 1, [](const Batch& batch) { return batch.at("x").ge(0).sum().item<int64_t>(); }},
        {"square", 0.25, [](const Batch& batch) { return batch.at("x").size(0); }}};
  }

  std::vector<int64_t> seen;  // The size of each micro-batch.

 private:
  at::Tensor w_ = AddParameter("w", Sharding({1}), {.mean = 1});
};

Layout LayoutOf(const World& world) { return Layout::Create({}, world.size()).value(); }

Runner MakeRunner(World& world, const std::shared_ptr<Scale>& model = std::make_shared<Scale>()) {
  return {model, world, LayoutOf(world), {.param_dtype = at::kDouble}};
}

std::vector<MicroBatch> FirstBatch(const at::Tensor& rows, World& world, BatchOptions batch) {
  return Loader(std::make_shared<Rows>(rows), world, LayoutOf(world), batch)
      .Read(0, rows.size(0), 1)
      .value();
}

double Gradient(const Runner& runner) {
  return CollectWhole(runner.engine(), DataParallelEngine::Quantity::kGradients)["w"]
      .item<double>();
}

TEST(RunnerTest, EachTermIsAMeanOverTheWholeBatchHoweverItIsCut) {
  // One live value of 4, three of 0, and none. The mean of the means would be 2, or not a number.
  const at::Tensor rows = Values({4, -1, -1, 0, 0, 0, -1, -1, -1}).view({3, 3});
  for (const int ranks : {1, 2, 4}) {
    for (const int64_t micro_size : {1, 2, 100}) {
      RunOnRanks(ranks, [&](World& world) {
        Runner runner = MakeRunner(world);
        const Losses losses = runner.Interpret(
            runner.Backpropagate(runner.Prepare(FirstBatch(rows, world, {3, micro_size}))));
        EXPECT_EQ(losses.total, 1.25);
        EXPECT_THAT(losses.terms, ElementsAre(std::pair("square", 1), std::pair("value", 1)));
        EXPECT_DOUBLE_EQ(Gradient(runner), 1.5);
      });
    }
  }
}

TEST(RunnerTest, ABatchWithNothingToCountAddsNothing) {
  RunOnRanks(2, [](World& world) {
    Runner runner = MakeRunner(world);
    EXPECT_EQ(runner
                  .Backpropagate(
                      runner.Prepare(FirstBatch(-at::ones({2, 3}, at::kDouble), world, {2})))[0]
                  .item<double>(),
              0);
    EXPECT_EQ(Gradient(runner), 0.5);
  });
}

TEST(RunnerTest, EveryRankRunsTheSameNumberOfMicroBatches) {
  RunOnRanks(2, [](World& world) {
    const auto model = std::make_shared<Scale>();
    Runner runner = MakeRunner(world, model);
    runner.Backpropagate(runner.Prepare(FirstBatch(at::ones({5, 1}, at::kDouble), world, {5, 2})));
    EXPECT_THAT(model->seen, ElementsAre(2, world.rank() == 0 ? 1 : 0));
  });
}

TEST(RunnerTest, EvaluationCoversEverySampleOnceAndLeavesNoGradient) {
  RunOnRanks(3, [](World& world) {
    Runner runner = MakeRunner(world);
    Loader loader(std::make_shared<Rows>(at::arange(9, at::kDouble).square().view({9, 1})), world,
                  LayoutOf(world), {.global_size = 4, .micro_size = 1, .prefetch = true});
    EXPECT_EQ(runner.Evaluate(loader)->terms["value"], 204.0 / 9);
    EXPECT_EQ(Gradient(runner), 0);
  });
}

}  // namespace
}  // namespace tessera

#include "trainer/data_parallel/engine.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <map>
#include <string>
#include <vector>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

using Quantity = DataParallelEngine::Quantity;
using Wholes = std::map<std::string, at::Tensor>;
using testing::ElementsAre;
using testing::HasSubstr;

struct Weights : ShardedModule {
  at::Tensor Add(const std::string& name, const at::Tensor& value, bool trainable = true) {
    return register_parameter(name, value, trainable);
  }
  using ShardedModule::AddParameter;
};

Wholes Whole(const DataParallelEngine& engine, Quantity quantity = Quantity::kGradients) {
  Wholes wholes;
  engine.VisitWhole(quantity, [&](const Parameter& parameter, const at::Tensor& whole) {
    wholes[parameter.name] = whole.clone();
  });
  return wholes;
}

// Runs `body` as a unit that has no inputs.
at::Tensor RunUnit(DataParallelEngine::Pass& pass, size_t unit,
                   const std::function<at::Tensor()>& body) {
  return pass.Run(unit, [&](const Tensors&) { return Tensors{body()}; }, {})[0];
}

void Backpropagate(const DataParallelEngine& engine, const PassOptions& options,
                   const std::function<at::Tensor()>& body) {
  DataParallelEngine::Pass pass = engine.StartPass(options);
  RunUnit(pass, 0, body).sum().backward();
}

// Four ranks as DDP, HSDP and FSDP, by the shard degree.
class EngineTest : public testing::TestWithParam<int> {
 protected:
  static void OnRanks(const std::function<void(int rank, const DataParallelGroups&)>& body,
                      int tensor_degree = 1) {
    RunOnRanks(4 * tensor_degree, [&](World& world) {
      const LayoutOptions options{.data = DataParallelKind::kHsdp,
                                  .shard_degree = GetParam(),
                                  .tensor_degree = tensor_degree};
      body(world.rank() / tensor_degree,
           DataParallelGroups::Of(world, Layout::Create(options, world.size()).value()));
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Shards, EngineTest, testing::Values(1, 2, 4));

TEST_P(EngineTest, SumsOrAveragesOverRanks) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor w = module.Add("w", Values({7}));
    const DataParallelEngine engine(module, {{w}}, groups);
    Backpropagate(engine, {.average = true}, [&] { return w * (rank + 1); });
    EXPECT_TRUE(Equal(Whole(engine)["w"], Values({2.5})));
    Backpropagate(engine, {}, [&] { return w * (rank + 1); });
    EXPECT_TRUE(Equal(Whole(engine)["w"], Values({12.5})));
  });
}

TEST_P(EngineTest, StartsFromTheFirstRanksValues) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor w = module.Add("w", Distinct({9, 13}, rank).t());
    const DataParallelEngine engine(module, {{w}}, groups);
    EXPECT_TRUE(Equal(Whole(engine, Quantity::kWeights)["w"], Distinct({9, 13}, 0).t()));
  });
}

TEST_P(EngineTest, RanksMayUseDifferentParametersOrNone) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    for (const bool skip_unused : {false, true}) {
      Weights module;
      const at::Tensor a = module.Add("a", Values({1}));
      const at::Tensor b = module.Add("b", Values({1}));
      const at::Tensor idle = module.Add("idle", Values({1}));
      const DataParallelEngine engine(module, {{a, b, idle}}, groups);
      Backpropagate(engine, {.average = true, .skip_unused = skip_unused}, [&] {
        if (rank == 0) return a * 12;
        return rank == 3 ? b * 20 : Values({5});
      });
      Wholes gradients = Whole(engine);
      EXPECT_TRUE(Equal(gradients["a"], Values({3})));
      EXPECT_TRUE(Equal(gradients["b"], Values({5})));
      EXPECT_TRUE(Equal(gradients["idle"], Values({0})));
      EXPECT_TRUE(a.grad().defined() && b.grad().defined());
      EXPECT_EQ(idle.grad().defined(), !skip_unused);
    }
  });
}

TEST_P(EngineTest, RanksMayProduceGradientsInAnyOrderOrReachOtherUnits) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor a = module.Add("a", at::ones({3}, at::kFloat));
    const at::Tensor b = module.Add("b", at::ones({5}, at::kDouble));
    const at::Tensor c = module.Add("c", at::ones({2}, at::kDouble));
    const DataParallelEngine engine(module, {{a, b}, {c}}, groups);
    DataParallelEngine::Pass pass = engine.StartPass();
    const at::Tensor first = RunUnit(pass, 0, [&] {
      const at::Tensor early = (rank % 2 == 0 ? a : b).sum();
      return early + 10 * (rank % 2 == 0 ? b : a).sum();
    });
    const at::Tensor second = RunUnit(pass, 1, [&] { return c.square().sum(); });
    (rank == 0 ? second : first).backward();
    Wholes gradients = Whole(engine);
    EXPECT_TRUE(Near(gradients["a"], at::full({3}, 21.0)));
    EXPECT_TRUE(Near(gradients["b"], at::full({5}, 12.0)));
    EXPECT_TRUE(Near(gradients["c"], at::full({2}, 2.0)));
  });
}

// Four layers. The first and last are tied, the second is frozen, and the third runs twice.
struct Chain : Weights {
  at::Tensor tied = Add("tied", Distinct({7, 7}, 1) / 3);
  at::Tensor frozen = Add("frozen", Distinct({7, 7}, 2) / 3, /*trainable=*/false);
  at::Tensor twice = Add("twice", Distinct({7, 7}, 3) / 3);
  at::Tensor bias = Add("bias", Distinct({7}, 4));

  std::vector<Tensors> Units() const { return {{tied}, {frozen}, {twice, bias}, {tied}}; }

  at::Tensor Loss(at::Tensor x, DataParallelEngine::Pass* pass = nullptr) const {
    for (const size_t unit : {0, 1, 2, 2, 3}) {
      const auto body = [&](const Tensors& in) {
        return Tensors{at::linear(in[0], Units()[unit][0], unit == 2 ? bias : at::Tensor()).tanh()};
      };
      x = (pass != nullptr ? pass->Run(unit, body, {x}) : body({x}))[0];
    }
    return x.square().sum();
  }
};

void ExpectSerialGradients(const DataParallelEngine& engine, const Chain& serial) {
  Wholes gradients = Whole(engine);
  for (const auto& item : serial.named_parameters()) {
    const at::Tensor& gradient = item->grad();
    EXPECT_TRUE(Near(gradients[item.key()], gradient.defined() ? gradient : at::zeros_like(*item)))
        << item.key();
  }
}

TEST_P(EngineTest, TiedFrozenAndRepeatedUnitsMatchOneRankHoweverPassesAreCombined) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    const at::Tensor x = Distinct({2, 4, 3, 7}, 5);  // [micro-batch, rank, sample, feature]
    const Chain serial;
    serial.Loss(x).backward();

    for (const std::string way : {"accumulated", "one backward", "outstanding", "retained"}) {
      SCOPED_TRACE(way);
      const Chain chain;
      const DataParallelEngine engine(chain, chain.Units(), groups);
      const auto loss = [&](int i, bool sync = true) {
        DataParallelEngine::Pass pass = engine.StartPass({.sync = sync});
        return chain.Loss(x[i][rank], &pass);
      };
      if (way == "accumulated") {
        loss(0, /*sync=*/false).backward();
        EXPECT_FALSE(chain.twice.grad().defined());
        loss(1).backward();
      } else if (way == "outstanding") {
        for (const at::Tensor& outstanding : {loss(0), loss(1)}) outstanding.backward();
      } else {
        const at::Tensor first = loss(0);
        const at::Tensor total = (first + loss(1)) / (way == "retained" ? 2 : 1);
        total.backward({}, /*retain_graph=*/true);
        if (way == "retained") total.backward();
      }
      EXPECT_FALSE(chain.frozen.grad().defined());
      ExpectSerialGradients(engine, serial);
    }
  });
}

TEST_P(EngineTest, APenaltyOnTheRestingWeightsAndALaterThawBothCount) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    const at::Tensor x = Distinct({4, 3, 7}, 5);
    const Chain serial;
    serial.frozen.requires_grad_();
    (serial.Loss(x) + serial.tied.square().sum()).backward();

    const Chain chain;
    const DataParallelEngine engine(chain, chain.Units(), groups);
    chain.frozen.requires_grad_();
    const at::Tensor before = chain.tied.square().sum() / 2;
    DataParallelEngine::Pass pass = engine.StartPass();
    const at::Tensor loss = chain.Loss(x[rank], &pass);
    (before + loss + chain.tied.square().sum() / 2).backward();
    ExpectSerialGradients(engine, serial);
  });
}

TEST_P(EngineTest, AnOutputThatIsAViewOfAWeightOutlivesTheGather) {
  OnRanks([](int, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor table = module.Add("table", Distinct({40, 2}).to(at::kFloat));
    const DataParallelEngine engine(module, {{table}, {}}, groups, {.param_dtype = at::kBFloat16});
    DataParallelEngine::Pass pass = engine.StartPass();
    const at::Tensor row = RunUnit(pass, 0, [&] { return table[39]; });
    row.sum().backward();
    EXPECT_TRUE(Equal(row, Distinct({40, 2}).to(at::kFloat).to(at::kBFloat16)[39]));
    EXPECT_TRUE(Near(Whole(engine)["table"].sum(0), Values({4, 4})));
  });
}

TEST_P(EngineTest, TheNormCountsEachElementOfTheModelOnce) {
  OnRanks(
      [](int, const DataParallelGroups& groups) {
        Weights module;
        const at::Tensor split =
            module.AddParameter("split", Sharding({2}, groups.model, Placement::Split(0)), {});
        const at::Tensor replicated = module.AddParameter("replicated", Sharding({1}), {});
        const DataParallelEngine engine(module, {{split, replicated}}, groups);
        Backpropagate(engine, {.average = true},
                      [&] { return split * (3 + groups.model.rank()) + replicated * 12; });
        EXPECT_EQ(engine.GradientNorm().item<double>(), 13);
        EXPECT_TRUE(Near(Whole(engine)["split"], Values({3, 4})));
      },
      /*tensor_degree=*/2);
}

TEST_P(EngineTest, CopiesOfAWeightInTheModelGroupGetTheSameBits) {
  const auto body = [](int, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor split =
        module.AddParameter("split", Sharding({65}, groups.model, Placement::Split(0)), {});
    const at::Tensor copied = module.AddParameter("copied", Sharding({3}), {});
    const DataParallelEngine engine(module, {{split, copied}}, groups);
    Backpropagate(engine, {},
                  [&] { return split.sum() + copied.sum() * (1 + 1e-6 * groups.model.rank()); });
    EXPECT_TRUE(Near(Whole(engine)["copied"], Values({4, 4, 4}), 0));
  };
  OnRanks(body, /*tensor_degree=*/2);
}

TEST_P(EngineTest, EmptyShardsAndPaddingAddNothingToTheNorm) {
  OnRanks([](int, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor five = module.Add("five", at::ones({5, 1}));
    const at::Tensor one = module.Add("one", at::ones({1, 1}));
    const DataParallelEngine engine(module, {{five, one}}, groups);
    Backpropagate(engine, {.average = true}, [&] { return five.sum() + one.sum(); });
    EXPECT_DOUBLE_EQ(engine.GradientNorm().item<double>(), std::sqrt(6));
  });
}

TEST_P(EngineTest, SmallUpdatesReachTheMasterWeights) {
  OnRanks([](int, const DataParallelGroups& groups) {
    Weights module;
    const at::Tensor w = module.Add("w", at::ones({1}));
    const DataParallelEngine engine(module, {{w}}, groups, {.param_dtype = at::kBFloat16});
    torch::optim::SGD optimizer({w}, 0.001);
    for (int step = 0; step < 100; ++step) {
      optimizer.zero_grad(/*set_to_none=*/step % 2 == 0);
      Backpropagate(engine, {.average = true}, [&] {
        EXPECT_EQ(w.scalar_type(), at::kBFloat16);
        return w * 1;
      });
      optimizer.step();
    }
    EXPECT_TRUE(Near(Whole(engine, Quantity::kWeights)["w"], Values({0.9}), 1e-4));
  });
}

TEST_P(EngineTest, GradientsAddUpInTheReduceDtype) {
  OnRanks([](int rank, const DataParallelGroups& groups) {
    // The gradient from each rank's list of micro-batches.
    const auto total = [&](at::ScalarType reduce_dtype, const std::vector<double>& gradients) {
      Weights module;
      const at::Tensor w = module.Add("w", at::ones({1}));
      const DataParallelEngine engine(module, {{w}}, groups,
                                      {.param_dtype = at::kBFloat16, .reduce_dtype = reduce_dtype});
      for (size_t i = 0; i < gradients.size(); ++i) {
        Backpropagate(engine, {.sync = i + 1 == gradients.size()},
                      [&] { return w * gradients[i]; });
      }
      return Whole(engine)["w"].item<double>();
    };
    EXPECT_EQ(total(at::kFloat, {256, 1, 1, 1, 1}), 4 * 260);
    const double own = std::array{256, 1, 0, 0}[rank];
    EXPECT_EQ(total(at::kFloat, {own}), 257);
    EXPECT_EQ(total(at::kBFloat16, {own}), 256);

    Weights module;
    const at::Tensor tied = module.Add("tied", at::ones({1}));
    const DataParallelEngine engine(module, {{tied}, {tied}}, groups,
                                    {.param_dtype = at::kBFloat16});
    DataParallelEngine::Pass pass = engine.StartPass();
    const at::Tensor first = RunUnit(pass, 0, [&] { return tied * 256; });
    (first + RunUnit(pass, 1, [&] { return tied * 1; })).sum().backward();
    EXPECT_EQ(Whole(engine)["tied"].item<double>(), 4 * 257);
  });
}

TEST_P(EngineTest, MistakesGetClearErrors) {
  OnRanks([](int, const DataParallelGroups& groups) {
    const Chain chain;
    EXPECT_THAT(ErrorOf([&] { DataParallelEngine(chain, {{chain.tied}}, groups); }),
                HasSubstr("frozen belongs to no unit"));
    const DataParallelEngine engine(chain, chain.Units(), groups);
    const std::vector<int64_t> resting = chain.tied.sizes().vec();
    DataParallelEngine::Pass pass = engine.StartPass();
    EXPECT_THAT(ErrorOf([&] { RunUnit(pass, 4, nullptr); }), HasSubstr("no unit 4"));
    EXPECT_THAT(ErrorOf([&] { RunUnit(pass, 0, [&] { return chain.tied.view({5}); }); }),
                HasSubstr("invalid"));
    EXPECT_EQ(chain.tied.sizes(), resting);
    at::Tensor leaked;
    RunUnit(pass, 0, [&] { return (leaked = chain.tied.sum()).detach(); });
    EXPECT_THAT(ErrorOf([&] { leaked.backward(); }),
                HasSubstr("tied did not come through the outputs"));
  });
}

// Notes the calls of a make-believe group of two, and moves nothing.
class Recorder final : public Backend {
 public:
  Waiter Start(Call call) override {
    const int64_t unit =
        std::max(call.output.numel(), call.input.defined() ? call.input.numel() : 0) / 64 - 1;
    if (call.kind == Call::Kind::kAllGather) events.push_back(absl::StrCat("gather ", unit));
    if (call.kind == Call::Kind::kReduceScatter) events.push_back(absl::StrCat("scatter ", unit));
    if (call.kind == Call::Kind::kAllReduce) events.push_back(absl::StrCat("sync ", unit));
    return [] {};
  }
  void Run(Call) override {}

  std::vector<std::string> events;
};

// The events of a pass over three units, of which unit i has 64 * (i + 1) weights.
std::vector<std::string> Schedule(bool sharded, bool forward_prefetch) {
  const auto recorder = std::make_shared<Recorder>();
  DataParallelGroups groups;
  (sharded ? groups.shard : groups.replicate) = Group({.name = "two", .ranks = {0, 1}}, recorder);
  Weights module;
  std::vector<Tensors> units(3);
  for (int i = 0; i < 3; ++i) units[i] = {module.Add(absl::StrCat(i), at::ones({64L * (i + 1)}))};
  const DataParallelEngine engine(module, units, groups,
                                  {.forward_prefetch = forward_prefetch ? 1 : 0});

  DataParallelEngine::Pass pass = engine.StartPass();
  at::Tensor x = at::ones({});
  Tensors gathered;
  for (int i = 0; i < 3; ++i) {
    x = RunUnit(pass, i, [&] {
      recorder->events.push_back(absl::StrCat("forward ", i));
      gathered.push_back(units[i][0].variable_data());
      const at::Tensor y = (x * units[i][0]).sum();
      y.register_hook(
          [&, i](const at::Tensor&) { recorder->events.push_back(absl::StrCat("backward ", i)); });
      return y;
    });
  }
  const auto held = [&](int i) { return gathered[i].storage().nbytes() > 0; };
  EXPECT_EQ(held(0) || held(1), !sharded);
  x.backward();
  EXPECT_EQ(held(0) || held(1) || held(2), !sharded);
  return recorder->events;
}

TEST(ScheduleTest, FsdpGathersAheadFreesAfterUseAndReducesDuringBackward) {
  EXPECT_THAT(Schedule(/*sharded=*/true, /*forward_prefetch=*/true),
              ElementsAre("gather 0", "gather 1", "forward 0", "gather 2", "forward 1", "forward 2",
                          "gather 1", "backward 2", "scatter 2", "gather 0", "backward 1",
                          "scatter 1", "backward 0", "scatter 0"));
  std::vector<std::string> forward = Schedule(/*sharded=*/true, /*forward_prefetch=*/false);
  forward.resize(6);
  EXPECT_THAT(forward, ElementsAre("gather 0", "forward 0", "gather 1", "forward 1", "gather 2",
                                   "forward 2"));
}

TEST(ScheduleTest, DdpReducesDuringBackward) {
  EXPECT_THAT(Schedule(/*sharded=*/false, /*forward_prefetch=*/true),
              ElementsAre("forward 0", "forward 1", "forward 2", "backward 2", "sync 2",
                          "backward 1", "sync 1", "backward 0", "sync 0"));
}

}  // namespace
}  // namespace tessera

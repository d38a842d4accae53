#include "trainer/planner/prediction.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "trainer/config/merged_config.h"
#include "trainer/families/built_ins.h"
#include "trainer/planner/calibrate.h"

namespace tessera {
namespace {

using testing::HasSubstr;

Prediction Predict(const std::string& text, const PlanRequest& request,
                   const std::vector<std::string>& hardware = {"h100"}) {
  MergedConfig config;
  EXPECT_EQ(config.MergeText(text, "the test"), absl::OkStatus());
  Registry registry;
  AddBuiltIns(registry);
  return Prediction::Of(config.config(), registry, Hardware::Load(hardware).value(), request)
      .value();
}

TEST(PredictionTest, AFewMicroBatchesStandForAll) {
  for (const char* layout : {"", "data { name: DDP }", "pipeline { degree: 4 }",
                             "pipeline { degree: 2 schedule: GPIPE } tensor { degree: 2 }"}) {
    const std::string text = absl::StrCat(
        "data { global_batch_size: 40 micro_batch_size: 1 } parallelism { ", layout, " }");
    const Prediction all = Predict(text, {.ranks = 8, .max_micro_batches = 100});
    const Prediction few = Predict(text, {.ranks = 8, .max_micro_batches = 0});
    EXPECT_NEAR(few.step_seconds / all.step_seconds, 1, 1e-3) << layout;
    EXPECT_NEAR(few.peak_bytes, all.peak_bytes, 1e-3 * all.peak_bytes) << layout;
    for (const auto& [group, traffic] : all.traffic) {
      EXPECT_EQ(few.traffic.at(group).calls, traffic.calls) << layout;
      EXPECT_EQ(few.traffic.at(group).bytes, traffic.bytes) << layout;
    }
  }
}

TEST(PredictionTest, PassesAreListedByKernel) {
  const Launches launches = Predict(
                                "model { llama { dim: 4096 heads: 32 layers: 3 } } "
                                "parallelism { data { param_dtype: BFLOAT16 } }",
                                {.ranks = 1})
                                .launches.value();
  EXPECT_EQ(launches.by_kernel.at("Gate").count, 3);
  // The rest: a block has four linear layers and the head is one more, each of three matmuls, and a
  // block's attention runs forward and backward.
  EXPECT_EQ(launches.all - launches.AllPasses().count, (3 * 4 + 1) * 3 + 3 * 2);
}

TEST(PredictionTest, LinearAttentionHasAsManyLaunchesAtAnyLength) {
  const auto launches = [](int length) {
    return Predict(absl::StrCat("model { llama { dim: 4096 heads: 32 mixer: GATED_DELTA_NET } } "
                                "parallelism { data { param_dtype: BFLOAT16 } } "
                                "data { global_batch_size: 1 sequence_length: ",
                                length, " }"),
                   {.ranks = 1})
        .launches.value()
        .all;
  };
  EXPECT_EQ(launches(4000), launches(1000));
}

TEST(PredictionTest, AStageThatIsNotPlayedIsAsIfItWere) {
  const std::string text = "data { micro_batch_size: 1 } parallelism { pipeline { degree: 4 } }";
  const Prediction usual = Predict(text, {.ranks = 4});
  const Prediction third = Predict(text, {.ranks = 4, .as_rank = 2});
  EXPECT_EQ(third.stage, 2);
  EXPECT_EQ(third.memory().bytes, usual.peaks[2].bytes);
  EXPECT_NEAR(third.step_seconds / usual.step_seconds, 1, 1e-9);
  EXPECT_EQ(usual.stage, 0);
  EXPECT_GT(usual.peaks[1].total(), usual.peaks[2].total());
}

TEST(PredictionTest, ARankWithFewSamplesShowsItsOwnMemoryButTheJobsPace) {
  const std::string text = "data { global_batch_size: 100 micro_batch_size: 1 }";
  const Prediction usual = Predict(text, {.ranks = 24, .max_micro_batches = 0});
  const auto view = [&](int rank) {
    return Predict(text, {.ranks = 24, .as_rank = rank, .max_micro_batches = 0});
  };
  EXPECT_EQ(view(19).memory().Of(MemoryUse::kActivations),
            usual.memory().Of(MemoryUse::kActivations));
  const Prediction empty = view(20);
  EXPECT_LT(empty.memory().total(), usual.memory().total());
  EXPECT_EQ(empty.peak_bytes, usual.peak_bytes);
  EXPECT_EQ(empty.step_seconds, usual.step_seconds);
}

TEST(PredictionTest, PrefetchingHidesTrafficAndTakesMemory) {
  const std::string model =
      "model { llama { dim: 2048 heads: 16 } } data { sequence_length: 2048 } ";
  // On this hardware a collective takes nothing from the computation that it overlaps.
  const std::string free = testing::TempDir() + "/free.textproto";
  std::ofstream(free) << "collective_share: 0";
  const Prediction with = Predict(model, {.ranks = 8}, {"h100", free});
  const Prediction without =
      Predict(model + "parallelism { fsdp { forward_prefetch: false backward_prefetch: NONE } }",
              {.ranks = 8}, {"h100", free});
  EXPECT_GT(Predict(model, {.ranks = 8}).step_seconds, with.step_seconds);
  EXPECT_LT(with.exposed_seconds(), 0.5 * without.exposed_seconds());
  EXPECT_NEAR(without.step_seconds - with.step_seconds,
              without.exposed_seconds() - with.exposed_seconds(), 1e-6);
  EXPECT_GT(with.memory().Of(MemoryUse::kBuffers), without.memory().Of(MemoryUse::kBuffers));
}

TEST(NetworkTest, TheMembersOfAHostShareWhatLeavesIt) {
  const Network network{.ranks_per_host = 2, .inside_host = {1, 100}, .between_hosts = {10, 10}};
  const at::Tensor x = at::empty({400}, at::kByte);
  const auto seconds = [&](Call::Kind kind, const std::vector<int>& ranks) {
    return network
        .LoadOf({.kind = kind, .input = x, .output = x}, {.ranks = ranks}, network.SpreadOf(ranks))
        .seconds();
  };
  EXPECT_DOUBLE_EQ(seconds(Call::Kind::kAllGather, {0, 1}), 1 + 200.0 / 100);
  EXPECT_DOUBLE_EQ(seconds(Call::Kind::kAllGather, {0, 2}), 10 + 200.0 / 10);
  EXPECT_DOUBLE_EQ(seconds(Call::Kind::kReduceScatter, {0, 1, 2, 3}), 11 + 300.0 / 2 / 10);
  EXPECT_DOUBLE_EQ(seconds(Call::Kind::kAllReduce, {0, 1, 2, 3}), 2 * (11 + 300.0 / 2 / 10));
  EXPECT_DOUBLE_EQ(seconds(Call::Kind::kBroadcast, {0, 1, 2}), 11 + 400.0 / 10);
  EXPECT_DOUBLE_EQ(seconds(Call::Kind::kAllToAll, {0, 1, 2, 3}), 11 + 200.0 / 10);
}

TEST(NetworkTest, CallsOnOneLinkShareItsBandwidth) {
  const Network network{.ranks_per_host = 1, .between_hosts = {0, 10}};
  const auto clock = std::make_shared<SimulatedClock>();
  const at::Tensor x = at::empty({400}, at::device(at::kMeta).dtype(at::kByte));
  std::vector<Backend::Waiter> waiters;
  for (const int peer : {1, 2}) {
    waiters.push_back(MakeSimulatedBackend({.ranks = {0, peer}}, network, clock)
                          ->Start({.kind = Call::Kind::kAllGather, .input = x, .output = x}));
  }
  for (const Backend::Waiter& wait : waiters) wait();
  EXPECT_DOUBLE_EQ(clock->now, 2 * 200.0 / 10);
}

TEST(CalibrationTest, ARankIsSlowBesideTheMedianOfThoseThatHaveTheLink) {
  const Calibration::Rates rates{"link", /*is_flops=*/false, {0, 100, 79, 0, 98, 300, 0, 0, 81}};
  EXPECT_EQ(rates.Median(), 98);
  EXPECT_THAT(rates.Slow(0.82), testing::ElementsAre(2));
  EXPECT_THAT(rates.Slow(0.8), testing::IsEmpty());
}

TEST(SimulatedDeviceTest, PowerStragglersAndCollectivesSlowAMatmulDown) {
  config::Hardware fields;
  fields.set_devices_per_host(1);
  fields.set_memory_bytes(1e9);
  fields.set_memory_bytes_per_second(1e6);
  fields.mutable_float32()->set_flops_per_second(1e3);
  fields.set_sustained_share(0.8);
  fields.set_rated_watts(800);
  fields.set_power_limit_watts(100);
  fields.set_speed_spread(0.1);
  fields.set_collective_share(0.25);
  const Hardware hardware = Hardware::From(fields).value();
  SimulatedDevice device(hardware, {.ranks = 100});
  const double alone = (1 + 0.1 * std::sqrt(2 * std::log(100))) / 0.8 / 0.5;
  for (const auto& [communicates_for, seconds] :
       {std::pair{0.0, alone}, {2, alone + 0.5}, {99, alone / 0.75}}) {
    *device.clock() = {.communicates_until = communicates_for};
    device.Spend({Cost::Kind::kMatmul, 1e3});
    EXPECT_NEAR(device.clock()->now, seconds, 1e-12);
  }
}

TEST(SimulatedDeviceTest, AnOperationCostsItsArithmeticOrItsBytesAndHasNoValues) {
  config::Hardware fields;
  fields.set_devices_per_host(1);
  fields.set_memory_bytes(1e9);
  fields.set_memory_bytes_per_second(1e6);
  fields.mutable_float32()->set_flops_per_second(1e3);
  const Hardware hardware = Hardware::From(fields).value();
  SimulatedDevice device(hardware, {});  // NOLINT(misc-const-correctness): ops change it.
  const at::Tensor a = at::empty({10, 20}, at::kMeta);
  const at::Tensor y = a.mm(at::empty({30, 20}, at::kMeta).t());
  EXPECT_DOUBLE_EQ(std::exchange(device.clock()->now, 0), 2 * 10 * 20 * 30 / 1e3);
  EXPECT_EQ(y.relu().sizes(), y.sizes());
  EXPECT_DOUBLE_EQ(device.clock()->now, 2 * 4 * 10 * 30 / 1e6);
  std::vector<int64_t> bytes;
  for (const SimulatedDevice::Change& change : device.Changes()) bytes.push_back(change.bytes);
  EXPECT_THAT(bytes, testing::ElementsAre(800, 2400, 1200, -2400, 1200, -1200));
  EXPECT_THAT([&] { y.sum().item(); },
              testing::ThrowsMessage<c10::NotImplementedError>(HasSubstr("needs the value")));
}

TEST(PredictionTest, AGpuPaysForWhatItsKernelsDo) {
  const auto predict = [](const std::string& more) {
    return Predict(R"(model { llama { dim: 4096 layers: 2 heads: 32 kv_heads: 8 ffn_dim: 14336 )" +
                       more + R"( } }
                      data { sequence_length: 8192 global_batch_size: 2 }
                      parallelism { data { param_dtype: BFLOAT16 } })",
                   {});
  };
  const Prediction plain = predict("");
  const Prediction window = predict("sliding_window: 1024");
  EXPECT_LT(window.step_seconds, plain.step_seconds);
  EXPECT_EQ(window.peak_bytes, plain.peak_bytes);  // There is no mask.
  // All experts are one matmul, and AdamW takes 72 tensors a launch.
  const auto launches = [&](int experts) {
    return predict(absl::StrCat("moe { experts: ", experts, " }")).launches.value().all;
  };
  EXPECT_EQ(launches(8), launches(4));
}

}  // namespace
}  // namespace tessera

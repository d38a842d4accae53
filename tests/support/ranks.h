// Runs a test body on several ranks, as threads of the test's process, and compares tensors.
//
//   RunOnRanks(2, [](World& world) {
//     const at::Tensor x = Values({1});
//     world.Everyone().AllReduce(x);
//     EXPECT_TRUE(Equal(x, Values({2})));
//   });
#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "parallel/world.h"

namespace tessera {

// The deadline of each collective. It is long, as many ranks may share a busy core.
inline constexpr std::chrono::seconds kTestTimeout{120};
inline constexpr WorldOptions kUnchecked{.timeout = kTestTimeout};
inline constexpr WorldOptions kChecked{.checked = true, .timeout = kTestTimeout};

using RankBody = std::function<void(World&)>;

// An exception on any rank fails the test. `host_of` can put the ranks on simulated hosts.
void RunOnRanks(int ranks, const WorldOptions& options, const RankBody& body,
                const std::function<Host(int rank)>& host_of = nullptr,
                const StandIn& stand_in = {});

// The same with kChecked, which catches missed waits and mismatched collectives.
void RunOnRanks(int ranks, const RankBody& body);

// Runs one rank of such a test on the calling thread.
void RunAsRank(const c10::intrusive_ptr<c10d::Store>& store, int rank, int ranks,
               const WorldOptions& options, const RankBody& body,
               const Host& host = Host::OfThisProcess(), const StandIn& stand_in = {});

// Options for a tensor on the calling rank's device. Values and Distinct put theirs there too.
at::TensorOptions Here(at::ScalarType dtype = at::kDouble);

// A float64 vector.
at::Tensor Values(const std::vector<double>& values);

// Float64 values of about unit size that depend only on the arguments.
at::Tensor Distinct(at::IntArrayRef shape, int seed = 0);

// Both require equal shapes. Equal also requires equal dtypes; Near bounds the absolute difference.
testing::AssertionResult Equal(const at::Tensor& actual, const at::Tensor& expected);
testing::AssertionResult Near(const at::Tensor& actual, const at::Tensor& expected,
                              double tolerance = 1e-12);

// The message of what `action` throws, or "no error".
std::string ErrorOf(const std::function<void()>& action);

}  // namespace tessera

#include "tests/support/ranks.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <sstream>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace tessera {
namespace {

at::Device& OwnDevice() {
  thread_local at::Device device = at::kCPU;
  return device;
}

std::string Show(const at::Tensor& tensor) {
  std::ostringstream text;
  text << tensor.flatten().slice(0, 0, 8).unsqueeze(0);
  return text.str();
}

}  // namespace

void RunAsRank(const c10::intrusive_ptr<c10d::Store>& store, int rank, int ranks,
               const WorldOptions& options, const RankBody& body, const Host& host,
               const StandIn& stand_in) {
  SCOPED_TRACE(testing::Message() << "rank " << rank << " of " << ranks);
  try {
    World world = World::Join(store, rank, ranks, options, host, stand_in).value();
    OwnDevice() = world.device();
    body(world);
    world.Leave();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  OwnDevice() = at::kCPU;
}

void RunOnRanks(int ranks, const WorldOptions& options, const RankBody& body,
                const std::function<Host(int rank)>& host_of, const StandIn& stand_in) {
  at::set_num_threads(1);
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      at::init_num_threads();
      RunAsRank(store, rank, ranks, options, body, host_of ? host_of(rank) : Host::OfThisProcess(),
                stand_in);
    });
  }
}

void RunOnRanks(int ranks, const RankBody& body) { RunOnRanks(ranks, kChecked, body); }

at::TensorOptions Here(at::ScalarType dtype) { return at::device(OwnDevice()).dtype(dtype); }

at::Tensor Values(const std::vector<double>& values) {
  return at::tensor(values, at::kDouble).to(OwnDevice());
}

at::Tensor Distinct(at::IntArrayRef shape, int seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kDouble).to(OwnDevice());
}

testing::AssertionResult Equal(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.defined() && actual.scalar_type() != expected.scalar_type()) {
    return testing::AssertionFailure()
           << "dtype " << actual.scalar_type() << ", expected " << expected.scalar_type();
  }
  return Near(actual, expected, 0);
}

testing::AssertionResult Near(const at::Tensor& actual, const at::Tensor& expected,
                              double tolerance) {
  if (!actual.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure()
           << c10::str("shape ", actual.sizes(), ", expected ", expected.sizes());
  }
  const at::Tensor a = actual.detach().cpu().to(at::kDouble);
  const at::Tensor b = expected.detach().cpu().to(at::kDouble);
  if (at::allclose(a, b, /*rtol=*/0, tolerance)) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "off by up to " << (a - b).abs().max().item<double>() << "\n"
         << Show(a) << "\nexpected\n"
         << Show(b);
}

std::string ErrorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace tessera

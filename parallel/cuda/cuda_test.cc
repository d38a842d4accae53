// What a CUDA build can show without a GPU.
#include <ATen/Context.h>
#include <gtest/gtest.h>

#include "parallel/cuda/nccl.h"
#include "parallel/cuda/runtime.h"

namespace tessera::cuda {
namespace {

TEST(CudaBuildTest, LinksLibtorchsCudaKernelsAndItsNccl) {
  EXPECT_TRUE(at::detail::getCUDAHooks().isBuilt());
  EXPECT_NO_THROW(CheckNcclHeader());
}

TEST(CudaBuildTest, FindsTheGpusThatLibtorchFinds) {
  const CudaFacts facts = Probe();
  EXPECT_GE(facts.build_version, 12000);
  EXPECT_EQ(facts.gpus.size(), at::detail::getCUDAHooks().deviceCount());
}

}  // namespace
}  // namespace tessera::cuda

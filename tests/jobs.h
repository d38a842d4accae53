// Tiny jobs from pieces of config, and what they compute.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <string>
#include <vector>

#include "parallel/world.h"
#include "trainer/comparison.h"
#include "trainer/job.h"

namespace tessera {

using Texts = std::vector<std::string>;

// The texts merge over a Llama of two blocks, in which few sizes divide. `add` may replace what is
// built in.
absl::StatusOr<Job> TryJob(World& world, const Texts& texts,
                           const std::function<void(Registry&)>& add = nullptr);

// Put fields into `parallelism.fsdp` and `parallelism.tensor`.
std::string Fsdp(const std::string& fields);
std::string Tensor(const std::string& fields);

// Those of the last of so many steps, with its loss and norm, on the CPU.
WholeTensors Gradients(World& world, const Texts& texts, int steps = 2);

}  // namespace tessera

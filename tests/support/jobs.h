// Tiny jobs from pieces of config, and what they compute.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/world.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/comparison.h"
#include "trainer/job/job.h"

namespace tessera {

using Texts = std::vector<std::string>;

inline constexpr const char* kTinyEvoformer = R"pb(
  model {
    evoformer {
      blocks: 1
      msa_dim: 6
      pair_dim: 5
      single_dim: 3
      msa_heads: 2
      msa_head_dim: 3
      pair_heads: 2
      pair_head_dim: 2
      multiplication_dim: 3
      outer_product_dim: 2
      transition_factor: 3
    }
  }
  data {
    global_batch_size: 3
    alignments { sequences: 5 hidden_fraction: 0.4 }
  }
)pb";

// The texts merge over a Llama of two blocks, in which few sizes divide.
absl::StatusOr<MergedConfig> TinyConfig(const Texts& texts);

// `add` may replace what is built in.
absl::StatusOr<Job> TryJob(World& world, const Texts& texts,
                           const std::function<void(Registry&)>& add = nullptr,
                           const InitialState& initial = {});
absl::StatusOr<Job> TryJob(const MergedConfig& config, World& world,
                           const std::function<void(Registry&)>& add = nullptr,
                           const InitialState& initial = {});

// Put fields into `parallelism`, and into its `fsdp` and `tensor`.
std::string Parallel(const std::string& fields);
std::string Fsdp(const std::string& fields);
std::string Tensor(const std::string& fields);

// Those of the last of so many steps, with its losses and norm, on the CPU.
WholeTensors Gradients(Job& job, int steps);
WholeTensors Gradients(World& world, const Texts& texts, int steps = 2);

}  // namespace tessera

// Builds tiny Jobs from fragments of textproto config, and collects their gradients.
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

// Merges `texts` over the config of a two-block Llama, whose sizes mostly do not divide evenly.
absl::StatusOr<MergedConfig> TinyConfig(const Texts& texts);

// Makes the data the bytes of `text`, or by default of some verses, with an example in each line.
// Under DPO, the lines are chosen and rejected in turn.
void AddLinesAsExamples(Registry& registry, const std::string& text = "");

// Creates a job from a tiny config. With `data.pack` and no files, it reads those verses. `add` may
// add to the Registry, or replace its built-in entries.
absl::StatusOr<Job> TryJob(World& world, const Texts& texts,
                           const std::function<void(Registry&)>& add = nullptr,
                           const InitialState& initial = {});
absl::StatusOr<Job> TryJob(const MergedConfig& config, World& world,
                           const std::function<void(Registry&)>& add = nullptr,
                           const InitialState& initial = {});

// Wrap `fields` in `parallelism`, `parallelism.fsdp` and `parallelism.tensor` respectively.
std::string Parallel(const std::string& fields);
std::string Fsdp(const std::string& fields);
std::string Tensor(const std::string& fields);

// Takes `steps` steps, and returns the last one's unsharded gradients, losses and gradient norm, on
// the CPU.
WholeTensors Gradients(Job& job, int steps);
WholeTensors Gradients(World& world, const Texts& texts, int steps = 2);

}  // namespace tessera

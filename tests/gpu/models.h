// Small models in bfloat16 whose sizes let every fast op of a GPU serve.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/support/jobs.h"

namespace tessera {

inline constexpr const char* kAlignedLlama = R"pb(
  model {
    llama {
      dim: 32
      layers: 1
      heads: 4
      kv_heads: 2
      head_dim: 16
      ffn_dim: 32
      init_std: 0.1
      attention_bias: false
      mlp_bias: false
    }
  }
  data { sequence_length: 32 global_batch_size: 2 }
  parallelism { data { param_dtype: BFLOAT16 } }
  optimizer { learning_rate: 3e-3 }
)pb";

// These merge over that.
inline constexpr const char* kPacked = "data { pack: true truncate: true }";
inline constexpr const char* kExperts = "model { llama { moe { experts: 4 top_k: 2 } } }";
inline constexpr const char* kAlignedEvoformer = R"pb(
  model {
    evoformer {
      blocks: 1
      msa_dim: 32
      pair_dim: 32
      single_dim: 8
      msa_heads: 2
      msa_head_dim: 16
      pair_heads: 2
      pair_head_dim: 16
      multiplication_dim: 32
      outer_product_dim: 8
      transition_factor: 2
    }
  }
  data {
    sequence_length: 8
    global_batch_size: 1
    alignments { sequences: 4 hidden_fraction: 0.4 }
  }
)pb";

// A job of kAlignedLlama and the texts. A Llama reads `text`, of which each line is a document, or
// by default some verses.
absl::StatusOr<Job> TryAlignedJob(World& world, const Texts& texts, const std::string& text = "");

// The loss of each of the job's next steps.
std::vector<double> TakeSteps(Job& job, int steps);

// All of a job's lines on its kernels.
std::string KernelsOf(const Job& job);

}  // namespace tessera

// Draws seeded random models, and random layouts over all mesh axes, for the layout sweeps.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/decoders.h"
#include "tests/support/jobs.h"
#include "tests/support/rng.h"

namespace tessera {

inline constexpr int kHeads = 12;
inline constexpr int kStages = 5;  // The number of stages of either model.

// A random model, with every setting that may change the result. A Draw adds a layout to it.
struct Subject {
  explicit Subject(Rng& rng)
      : is_llama(!rng.OneIn(8)), is_fp8(rng.OneIn(8)), is_tied(rng.OneIn(2)) {
    has_experts = is_llama && rng.OneIn(2);
    has_mlp = is_llama && (!has_experts || rng.OneIn(2));
    texts = {Parallel("data { param_dtype: FLOAT64 }"), is_fp8 ? "fp8 { enabled: true }" : ""};
    if (!is_llama) {
      texts.insert(texts.end(), {kTinyEvoformer, "model { evoformer { blocks: 3 } }"});
      return;
    }
    std::string llama =
        absl::StrCat("layers: 3 head_dim: 2 dropout: 0.1 heads: ", kHeads, " kv_heads: ");
    llama += rng.Any({"1", "2", "3", "4", "12"});
    llama += rng.Any({"", "", "sliding_window: 3"});
    if (is_tied) llama += "tie_embeddings: true ";
    if (has_experts) {
      absl::StrAppend(&llama,
                      "mlp_bias: false moe { experts: 5 balance_weight: 0.3 shared_experts: ",
                      has_mlp ? 2 : 0, " top_k: ", rng.Any({"1", "2", "3"}), "}");
    }
    texts.push_back("model { llama { " + llama + " } } data { global_batch_size: 7 }");
  }

  // A decoder of that family, with random KV heads, tying and precision.
  Subject(Rng& rng, const DecoderVariant& variant)
      : is_llama(true),
        is_fp8(rng.OneIn(6)),
        is_tied(rng.OneIn(2)),
        has_experts(variant.has_experts),
        has_mlp(variant.has_mlp),
        has_delta_net(absl::StrContains(variant.fields, "delta_net")) {
    const bool is_latent = absl::StrContains(variant.fields, "latent");
    texts = {Parallel("data { param_dtype: FLOAT64 }"), is_fp8 ? "fp8 { enabled: true }" : "",
             absl::StrCat("model { llama { layers: 3 head_dim: 8 dropout: 0.1 heads: ", kHeads,
                          " kv_heads: ", is_latent ? "12" : rng.Any({"1", "2", "3", "4", "12"}),
                          " tie_embeddings: ", is_tied ? "true" : "false", " } }"),
             absl::StrCat("model { llama { ", variant.fields, " } }"),
             rng.Any({"", "data { pack: true sequence_length: 29 }"})};
  }

  bool is_llama;
  bool is_fp8;
  bool is_tied;
  bool has_experts;
  bool has_mlp;
  bool has_delta_net = false;
  Texts texts;
};

class Draw {
 public:
  Draw(Rng& rng, const Subject& subject, int max_ranks)
      : rng_(rng), max_ranks_(max_ranks), texts_(subject.texts) {
    int inside = 1;  // The context ranks that use the all-to-all. A ring spans the rest.
    do {
      DrawDegrees(subject.is_llama);
      inside = DivisorOf(sequence_);
    } while (ranks() > max_ranks_ || ranks() * 4 <= max_ranks_ ||
             (subject.is_llama && kHeads % (tensor_ * inside) != 0));
    Add(absl::StrCat("tensor { degree: ", tensor_, " ",
                     rng.Any({"", "sequence_parallel: false", "enable_async: true"}), "}"));
    const std::string ring = absl::StrCat(" method: RING all_to_all_degree: ", inside);
    Add(absl::StrCat(subject.is_llama ? "context" : "axial", " { degree: ", sequence_,
                     subject.is_llama && inside < sequence_ ? ring : "", " }"));
    const char* const unsharded = rng.OneIn(2) ? "DDP" : "HSDP";
    const char* const name = shards_ == 1 ? unsharded : "HSDP";
    Add(absl::StrCat("data { num_replicas: ", replicas_, " name: ", replicas_ == 1 ? "FSDP" : name,
                     " }"));
    Add(rng.Any({"", "", "axis_order: ['dp_replicate', 'dp_shard']",
                 "axis_order: ['tensor', 'context', 'dp_shard', 'axial']"}));
    AddPipeline();
    if (subject.is_llama) AddModules(subject);
    AddOptions(subject);
  }

  int ranks() const { return pipeline_ * replicas_ * shards_ * sequence_ * tensor_; }
  const Texts& texts() const { return texts_; }

 private:
  void Add(const std::string& fields) { texts_.push_back(Parallel(fields)); }

  int DivisorOf(int number) {
    std::vector<int> divisors;
    for (int d = 1; d <= number; ++d) {
      if (number % d == 0) divisors.push_back(d);
    }
    return rng_.OneOf(divisors);
  }

  void DrawDegrees(bool is_llama) {
    pipeline_ = rng_.OneOf<int>({1, 1, 2, 2, 2, 3, 4, kStages});
    replicas_ = rng_.OneOf<int>({1, 1, 2, 3});
    shards_ = rng_.OneOf<int>({1, 2, 2, 3});
    sequence_ = rng_.OneOf<int>({1, 1, 1, 2, 2, 3, 4, 4, 5});
    tensor_ = is_llama ? rng_.OneOf<int>({1, 2, 2, 3, 4}) : rng_.OneOf<int>({1, 2});
  }

  void AddPipeline() {
    Texts schedules = {"schedule: GPIPE", "schedule: ONE_F_ONE_B", "schedule: ZERO_BUBBLE",
                       "schedule: ZERO_BUBBLE"};
    if (pipeline_ == 2) {
      schedules.insert(schedules.end(),
                       {"schedule: INTERLEAVED_1F1B", "schedule: INTERLEAVED_1F1B",
                        "split_before: '*s.0'", "schedule: ZERO_BUBBLE chunks_per_rank: 2"});
    }
    Add(absl::StrCat("pipeline { degree: ", pipeline_, " ", rng_.Any(schedules),
                     rng_.OneIn(3) ? " reduce_once: true }" : "}"));
  }

  void AddModules(const Subject& subject) {
    const int stage = ranks() / pipeline_;
    for (const std::string module : {"o_proj", "mlp", "lm_head"}) {
      if (rng_.OneIn(3) || (module == "mlp" && !subject.has_mlp)) continue;
      Add(absl::StrCat(module, " { tensor_degree: ", DivisorOf(stage), " }"));
    }
    if (!subject.has_experts) return;
    const int experts = DivisorOf(stage);
    Add(absl::StrCat("expert { degree: ", experts, " tensor_degree: ", DivisorOf(stage / experts),
                     " }"));
  }

  void AddOptions(const Subject& subject) {
    // In fp8, a micro-batch has scales of its own.
    texts_.push_back(subject.is_fp8 ? rng_.Any({"", Fsdp("te_shard_fp8_weight: true")})
                                    : rng_.Any({"", "data { micro_batch_size: 1 }",
                                                "data { micro_batch_size: 2 }"}));
    texts_.push_back(
        rng_.Any({"", "", "recompute { stages: '*' }", "recompute { every: 2 selective: true }"}));
    for (const std::string field :
         {"activation_checkpointing_reentrant: false", "activation_cpu_offload: true",
          "cpu_offload: true", "auto_wrap: false wrap: '*s.1'",
          "ignored_modules: ['*norm*', '*embed*', '*.1']", "forward_prefetch_limit: 2"}) {
      if (rng_.OneIn(5)) texts_.push_back(Fsdp(field));
    }
    if (replicas_ == 1 && rng_.OneIn(3)) {
      texts_.push_back(Fsdp("sharding_strategy: SHARD_GRAD_OP"));
    }
    if (!subject.is_llama || !rng_.OneIn(4)) return;
    std::string plan;
    const auto add = [&](const std::string& pattern, const Texts& styles) {
      plan += "layer_plan { pattern: '" + pattern + "' style: " + rng_.Any(styles) + "} ";
    };
    const Texts split = {"COLUMN_WISE", "ROW_WISE"};
    for (const char* const pattern : {"*.o_proj", "*.embed_tokens"}) add(pattern, split);
    if (subject.has_mlp) add("*.up_proj", split);
    if (!subject.is_tied) add("lm_head", split);
    if (subject.has_delta_net) {
      add("*.in_proj_v", {"ROW_WISE", "SEQUENCE_PARALLEL", "REPLICATED"});
      add("*.in_proj_*", split);
    }
    add("*_proj", {"COLUMN_WISE", "ROW_WISE", "SEQUENCE_PARALLEL", "REPLICATED"});
    add("*norm", {"SEQUENCE_PARALLEL", "REPLICATED"});
    texts_.push_back(Tensor(plan));
  }

  Rng& rng_;
  int max_ranks_;
  int pipeline_ = 1;
  int replicas_ = 1;
  int shards_ = 1;
  int sequence_ = 1;  // The context degree of a Llama, or the axial degree of an Evoformer.
  int tensor_ = 1;
  Texts texts_;
};

}  // namespace tessera

// The sizes and loss weights of an AlphaFold, by default AlphaFold2's. configs/config.proto
// describes each field.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "models/evoformer/options.h"

namespace tessera {

struct ExtraMsaOptions {
  int64_t blocks = 4;
  int64_t dim = 64;
  int64_t heads = 8;
  int64_t head_dim = 8;

  void ForEachField(const auto& visit) {
    visit("blocks", blocks);
    visit("dim", dim);
    visit("heads", heads);
    visit("head_dim", head_dim);
  }
};

struct TemplateOptions {
  int64_t blocks = 2;
  int64_t dim = 64;
  int64_t heads = 4;
  int64_t head_dim = 16;
  int64_t transition_factor = 2;

  void ForEachField(const auto& visit) {
    visit("blocks", blocks);
    visit("dim", dim);
    visit("heads", heads);
    visit("head_dim", head_dim);
    visit("transition_factor", transition_factor);
  }
};

struct StructureOptions {
  int64_t layers = 8;
  int64_t heads = 12;
  int64_t head_dim = 16;
  int64_t query_points = 4;
  int64_t value_points = 8;
  int64_t angle_dim = 128;
  double dropout = 0.1;

  void ForEachField(const auto& visit) {
    visit("layers", layers);
    visit("heads", heads);
    visit("head_dim", head_dim);
    visit("query_points", query_points);
    visit("value_points", value_points);
    visit("angle_dim", angle_dim);
    visit("dropout", dropout);
  }
};

struct AlphaFoldOptions {
  // Validates the options. Errors name the fields as the trainer's config does.
  absl::Status Check(int tensor_degree) const;

  EvoformerOptions evoformer{.masked_msa_weight = 2, .distogram_weight = 0.3};
  ExtraMsaOptions extra_msa;
  TemplateOptions template_stack;
  StructureOptions structure;
  int64_t plddt_dim = 128;
  int64_t recycles = 3;
  bool zero_init = true;
  double backbone_fape_weight = 0.5;
  double side_chain_fape_weight = 0.5;
  double unclamped_share = 0.1;
  double torsion_weight = 1;
  double plddt_weight = 0.01;
  double aligned_error_weight = 0.1;
  double resolved_weight = 0.01;
  double violation_weight = 0;

  // Names each field, so that the trainer can read it from a config.
  void ForEachField(const auto& visit) {
    visit("evoformer", evoformer);
    visit("extra_msa", extra_msa);
    visit("template_stack", template_stack);
    visit("structure", structure);
    visit("plddt_dim", plddt_dim);
    visit("recycles", recycles);
    visit("zero_init", zero_init);
    visit("backbone_fape_weight", backbone_fape_weight);
    visit("side_chain_fape_weight", side_chain_fape_weight);
    visit("unclamped_share", unclamped_share);
    visit("torsion_weight", torsion_weight);
    visit("plddt_weight", plddt_weight);
    visit("aligned_error_weight", aligned_error_weight);
    visit("resolved_weight", resolved_weight);
    visit("violation_weight", violation_weight);
  }
};

}  // namespace tessera

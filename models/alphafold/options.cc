#include "models/alphafold/options.h"

#include <tuple>

#include "parallel/bounds.h"
#include "parallel/status.h"

namespace tessera {

absl::Status AlphaFoldOptions::Check(int tensor_degree) const {
  TESSERA_RETURN_IF_ERROR(evoformer.Check(tensor_degree));
  // Far beyond any model.
  constexpr int64_t kMaxFeatures = 1 << 16;
  constexpr int64_t kMaxParts = 1 << 10;
  TESSERA_RETURN_IF_ERROR(CheckBounds({
      {"extra_msa.blocks", extra_msa.blocks, 0, kMaxParts},
      {"extra_msa.dim", extra_msa.dim, 1, kMaxFeatures},
      {"extra_msa.heads", extra_msa.heads, 1, kMaxParts},
      {"extra_msa.head_dim", extra_msa.head_dim, 1, kMaxParts},
      {"template_stack.blocks", template_stack.blocks, 0, kMaxParts},
      {"template_stack.dim", template_stack.dim, 1, kMaxFeatures},
      {"template_stack.heads", template_stack.heads, 1, kMaxParts},
      {"template_stack.head_dim", template_stack.head_dim, 1, kMaxParts},
      {"template_stack.transition_factor", template_stack.transition_factor, 1, kMaxParts},
      {"structure.layers", structure.layers, 1, kMaxParts},
      {"structure.heads", structure.heads, 1, kMaxParts},
      {"structure.head_dim", structure.head_dim, 1, kMaxParts},
      {"structure.query_points", structure.query_points, 1, kMaxParts},
      {"structure.value_points", structure.value_points, 1, kMaxParts},
      {"structure.angle_dim", structure.angle_dim, 1, kMaxFeatures},
      {"alphafold.plddt_dim", plddt_dim, 1, kMaxFeatures},
      {"alphafold.recycles", recycles, 0, 100},
  }));
  TESSERA_RETURN_IF_ERROR(CheckFractions({{"structure.dropout", structure.dropout}}));
  TESSERA_RETURN_IF_ERROR(CheckEach({{"alphafold.unclamped_share", unclamped_share}}, "from 0 to 1",
                                    [](double share) { return share >= 0 && share <= 1; }));
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({
      {"alphafold.backbone_fape_weight", backbone_fape_weight},
      {"alphafold.side_chain_fape_weight", side_chain_fape_weight},
      {"alphafold.torsion_weight", torsion_weight},
      {"alphafold.plddt_weight", plddt_weight},
      {"alphafold.aligned_error_weight", aligned_error_weight},
      {"alphafold.resolved_weight", resolved_weight},
      {"alphafold.violation_weight", violation_weight},
  }));
  for (const auto& [stack, blocks, heads] :
       {std::tuple{"extra_msa", extra_msa.blocks, extra_msa.heads},
        {"template_stack", template_stack.blocks, template_stack.heads}}) {
    if (blocks == 0 || heads % tensor_degree == 0) continue;
    return BadInput("tensor.degree is ", tensor_degree, ", but ", stack, ".heads (", heads,
                    ") is not a multiple of it. axial.degree need divide nothing.");
  }
  return absl::OkStatus();
}

}  // namespace tessera

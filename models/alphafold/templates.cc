#include "models/alphafold/templates.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <cmath>
#include <functional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "autograd/differentiable.h"
#include "autograd/redistribute.h"
#include "models/alphafold/residues.h"
#include "models/evoformer/embedder.h"
#include "models/evoformer/features.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

constexpr int64_t kTemplateClasses = kGap + 1;
constexpr int64_t kAngleFeatures = kTemplateClasses + 5 * kTorsions;
constexpr int64_t kTemplateBins = 39;
// Of the last four features, three are a direction, which the published models leave at 0.
constexpr int64_t kPairFeatures = kTemplateBins + 1 + 2 * kTemplateClasses + 4;

// The geometry stays in float64, so that no dtype moves a distance into another bin.
Conformation TemplatesOf(const Batch& batch) {
  const at::Tensor& atoms = batch.at("template_atoms");
  return {batch.at("template_residues"), atoms, batch.at("template_atom_mask").to(atoms.dtype())};
}

// The mask of the pairs of real residues, for each template: [batch * T, R, R].
at::Tensor TemplatePairMask(const Batch& batch) {
  return grid::PairMask(
      batch.at("residue_mask").unsqueeze(1).expand_as(batch.at("template_residues")).flatten(0, 1));
}

}  // namespace

at::Tensor DistanceFeatures(const at::Tensor& own, const at::Tensor& all, double first,
                            double width, int64_t bins, at::ScalarType dtype) {
  const at::Tensor bin = ((SquaredDistances(own, all).sqrt_() - first) / width).ceil_() - 1;
  return OneHot(bin.clamp_max_(bins - 1), bins, dtype);
}

TemplateEmbedder::TemplateEmbedder(const AlphaFoldOptions& options, const ModelLayout& layout)
    : options_(options.template_stack),
      block_options_{{options_.dim, options_.heads, options_.head_dim},
                     options_.dim,
                     options_.transition_factor,
                     options.evoformer.pair_dropout,
                     /*attends_first=*/true},
      layout_(layout) {
  const auto child = [](Module& parent, const char* name) {
    return parent.register_module(name, std::make_shared<Module>());
  };
  const auto linear = [&](Module& parent, const char* name, int64_t in, int64_t out, bool bias) {
    return parent.register_module(
        name, std::make_shared<Linear>(in, out, grid::ProjectionOptions(in, layout.kernels, bias)));
  };
  const int64_t msa_dim = options.evoformer.msa_dim;
  Module& angles = *child(*this, "template_single_embedder");
  angles_in_ = linear(angles, "linear_1", kAngleFeatures, msa_dim, true);
  angles_out_ = linear(angles, "linear_2", msa_dim, msa_dim, true);
  pairs_ =
      linear(*child(*this, "template_pair_embedder"), "linear", kPairFeatures, options_.dim, true);

  Module& stack = *child(*this, "template_pair_stack");
  Module& list = *child(stack, "blocks");
  for (int64_t i = 0; i < options_.blocks; ++i) {
    blocks_.push_back(list.register_module(
        absl::StrCat(i), std::make_shared<PairStack>(
                             absl::StrCat("template_embedder.template_pair_stack.blocks.", i),
                             block_options_, layout)));
  }
  norm_ = stack.register_module("layer_norm",
                                std::make_shared<LayerNorm>(options_.dim, layout.kernels));

  const int64_t width = options_.heads * options_.head_dim;
  attention_ = child(*child(*this, "template_pointwise_att"), "mha");
  query_ = linear(*attention_, "linear_q", options.evoformer.pair_dim, width, false);
  key_ = linear(*attention_, "linear_k", options_.dim, width, false);
  value_ = linear(*attention_, "linear_v", options_.dim, width, false);
  output_ = linear(*attention_, "linear_o", width, options.evoformer.pair_dim, true);
}

// A residue counts if it has the four atoms that define psi.
at::Tensor TemplateEmbedder::RowMask(const Batch& batch) {
  return batch.at("template_atom_mask").narrow(-1, 0, kOxygen + 1).all(-1);
}

at::Tensor TemplateEmbedder::Rows(const Batch& batch, Range some, const Sharding& msa_held) const {
  const Conformation own =
      TemplatesOf(batch).Map([&](const at::Tensor& x) { return x.slice(1, some.begin, some.end); });
  const auto [angles, mask] = own.Torsions();
  const at::Tensor signs = at::constant_pad_nd(
      LookUp(ResidueTables::Get().chi_sign, own.residues, angles), {kTorsions - kChiAngles, 0}, 1);
  const at::Tensor features =
      at::cat({OneHot(own.residues, kTemplateClasses, angles.scalar_type()), angles.flatten(-2),
               (angles * signs.unsqueeze(-1)).flatten(-2), mask},
              -1);
  const at::Tensor hidden =
      angles_in_->forward(features.to(angles_in_->weight().dtype()), msa_held);
  return angles_out_->forward(hidden.relu(), msa_held);
}

Tensors TemplateEmbedder::ParametersOfRows() const {
  return Joined(angles_in_->parameters(), angles_out_->parameters());
}

std::vector<Stage> TemplateEmbedder::Stages() const {
  std::vector<Stage> stages;
  // The templates' representation travels as the last activation.
  const auto add = [&](const std::string& name, const Tensors& parameters, bool is_block,
                       const std::function<void(Tensors&, const MicroBatch&)>& change) {
    const auto run = [this, parameters, change](const Tensors& x, const MicroBatch& batch) {
      Stage::Output output{x};
      if (batch.tensors.at("template_mask").size(1) == 0) return output;
      const SummedTogether in_one_call(parameters, layout_.axial.group());
      change(output.activations, batch);
      return output;
    };
    stages.push_back({name, parameters, run, is_block});
  };
  add("template_embedder.template_pair_embedder", pairs_->parameters(), /*is_block=*/false,
      [this](Tensors& x, const MicroBatch& batch) { x.push_back(EmbedPairs(batch.tensors)); });
  for (const auto& block : blocks_) {
    add(block->path(), block->parameters(), /*is_block=*/true,
        [this, block](Tensors& x, const MicroBatch& batch) {
          x.back() = Update(*block, x.back(), batch);
        });
  }
  add("template_embedder.template_pointwise_att",
      Joined(norm_->parameters(), attention_->parameters()), /*is_block=*/false,
      [this](Tensors& x, const MicroBatch& batch) {
        x[1] = x[1] + Attend(x[1], x.back(), batch.tensors);
        x.pop_back();
      });
  return stages;
}

double TemplateEmbedder::MultiplyAdds(int64_t residues) const {
  return static_cast<double>(options_.blocks) * block_options_.MultiplyAdds(residues);
}

at::Tensor TemplateEmbedder::EmbedPairs(const Batch& batch) const {
  const at::ScalarType dtype = pairs_->weight().scalar_type();
  const Sharding held = ShardedByRows(layout_, TemplatePairMask(batch), options_.dim);
  const Conformation all =
      TemplatesOf(batch).Map([](const at::Tensor& x) { return x.flatten(0, 1); });
  const auto own_pairs = [&](const at::Tensor& mask) {
    return grid::OwnRows(grid::PairMask(mask.gt(0)), held).unsqueeze(-1).to(dtype);
  };
  const auto [points, has_point] = all.BetaCarbons();
  const at::Tensor has_distance = own_pairs(has_point);
  const at::Tensor classes = OneHot(all.residues, kTemplateClasses, dtype);
  const std::vector<int64_t> shape = held.Resized(-1, kTemplateClasses).LocalShape();
  const at::Tensor features = at::cat(
      {DistanceFeatures(grid::OwnRows(points, held), points, 3.25, 1.25, kTemplateBins, dtype)
           .mul_(has_distance),
       has_distance, classes.unsqueeze(kRowDim).expand(shape),
       grid::OwnRows(classes, held).unsqueeze(kColumnDim).expand(shape),
       at::constant_pad_nd(at::ones_like(has_distance), {3, 0})},
      -1);
  return pairs_->forward(features.mul_(own_pairs(all.Backbone().mask)), held);
}

at::Tensor TemplateEmbedder::Update(const PairStack& block, const at::Tensor& templates,
                                    MicroBatch batch) const {
  const at::Tensor mask = TemplatePairMask(batch.tensors);
  batch.first_sample *= batch.tensors.at("template_mask").size(1);
  GridResidual residual(templates, ShardedByRows(layout_, mask, options_.dim));
  block.Update(residual, mask, batch);
  return residual.Sum();
}

// Each pair of residues attends over the same pair in the templates.
at::Tensor TemplateEmbedder::Attend(const at::Tensor& pair, const at::Tensor& templates,
                                    const Batch& batch) const {
  const Sharding held = ShardedByRows(layout_, TemplatePairMask(batch), options_.dim);
  const at::Tensor& mask = batch.at("template_mask");
  const auto by_head = [&](const at::Tensor& x) {
    return x.unflatten(-1, {options_.heads, options_.head_dim});
  };
  const Tensors projected =
      Linear::Together({key_.get(), value_.get()}, norm_->forward(templates, held), held);
  const at::Tensor keys = by_head(projected[0]).unflatten(0, mask.sizes());
  const at::Tensor values = by_head(projected[1]).unflatten(0, mask.sizes());
  const at::ScalarType wide = at::toOpMathType(pair.scalar_type());
  const at::Tensor logits =  // [batch, T, rows, R, heads, 1]
      (by_head(query_->forward(pair, held)).unsqueeze(1) * keys).sum(-1, /*keepdim=*/true).to(wide);
  const at::Tensor bias =
      grid::KeyBias(mask.to(wide)).view({mask.size(0), mask.size(1), 1, 1, 1, 1});
  const at::Tensor probabilities = bias.add(logits, 1 / std::sqrt(options_.head_dim)).softmax(1);
  const at::Tensor mixed = (probabilities.to(pair.dtype()) * values).sum(1).flatten(-2);
  return output_->forward(mixed, held) * mask.any(1).view({mask.size(0), 1, 1, 1});
}

}  // namespace tessera

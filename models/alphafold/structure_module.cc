#include "models/alphafold/structure_module.h"

#include <ATen/ATen.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "autograd/redistribute.h"

namespace tessera {
namespace {

constexpr double kAngstromsInNanometre = 10;
constexpr int kAngleBlocks = 2;

}  // namespace

StructureModule::StructureModule(const AlphaFoldOptions& options, const ModelLayout& layout)
    : options_(options.structure), axial_(layout.axial.group()) {
  const int64_t dim = options.evoformer.single_dim;
  const int64_t angle_dim = options_.angle_dim;
  const auto child = [](Module& parent, const std::string& name) -> Module& {
    return *parent.register_module(name, std::make_shared<Module>());
  };
  const auto norm = [&](Module& parent, const char* name, int64_t width) {
    return parent.register_module(name, std::make_shared<LayerNorm>(width, layout.kernels));
  };
  const auto linear = [&](Module& parent, const char* name, int64_t in, int64_t out) {
    return parent.register_module(
        name, std::make_shared<Linear>(in, out, grid::ProjectionOptions(in, layout.kernels)));
  };
  single_norm_ = norm(*this, "layer_norm_s", dim);
  pair_norm_ = norm(*this, "layer_norm_z", options.evoformer.pair_dim);
  input_ = linear(*this, "linear_in", dim, dim);
  attention_ = register_module("ipa", std::make_shared<PointAttention>(options, layout.kernels));
  attention_norm_ = norm(*this, "layer_norm_ipa", dim);

  Module& transition = child(*this, "transition");
  Module& layer = child(child(transition, "layers"), "0");
  for (const char* const name : {"linear_1", "linear_2", "linear_3"}) {
    transition_.push_back(linear(layer, name, dim, dim));
  }
  transition_norm_ = norm(transition, "layer_norm", dim);
  update_ = linear(child(*this, "bb_update"), "linear", dim, 6);

  Module& resnet = child(*this, "angle_resnet");
  angles_of_single_ = linear(resnet, "linear_in", dim, angle_dim);
  angles_of_initial_ = linear(resnet, "linear_initial", dim, angle_dim);
  Module& blocks = child(resnet, "layers");
  for (int i = 0; i < kAngleBlocks; ++i) {
    Module& block = child(blocks, absl::StrCat(i));
    angle_layers_.push_back(linear(block, "linear_1", angle_dim, angle_dim));
    angle_layers_.push_back(linear(block, "linear_2", angle_dim, angle_dim));
  }
  angles_ = linear(resnet, "linear_out", angle_dim, 2 * kTorsions);
}

Structure StructureModule::forward(const at::Tensor& single, const at::Tensor& pair,
                                   const ResidueRows& rows, const MicroBatch& batch) const {
  const SummedTogether in_one_call(parameters(), axial_);
  const at::ScalarType dtype = input_->weight().scalar_type();
  const Sharding held = rows.Of(single);
  const at::Tensor initial = single_norm_->forward(single.to(dtype), held);
  const at::Tensor normed = pair_norm_->forward(pair.to(dtype), rows.pair());
  const at::Tensor bias = attention_->BiasOf(normed, batch.tensors.at("residue_mask"), rows);

  at::Tensor x = input_->forward(initial, held);
  Frames frames = Frames::Identity(x.sizes().slice(0, 2), x.options());
  std::vector<at::Tensor> singles;
  std::vector<Frames> backbones;
  for (int64_t layer = 0; layer < options_.layers; ++layer) {
    const auto add = [&](const at::Tensor& update, const LayerNorm& norm, const char* site) {
      x = norm.forward(batch.Dropout(x + update, held, is_training() ? options_.dropout : 0,
                                     absl::StrCat("structure_module.", layer, ".", site)),
                       held);
    };
    add(attention_->forward(x, frames, normed, bias, rows), *attention_norm_, "ipa");
    const at::Tensor hidden =
        transition_[1]->forward(transition_[0]->forward(x, held).relu(), held).relu();
    add(transition_[2]->forward(hidden, held), *transition_norm_, "transition");
    frames = frames * Frames::OfUpdate(update_->forward(x, held));
    if (batch.is_last_pass || layer + 1 == options_.layers) {
      singles.push_back(x);
      backbones.push_back({frames.rotation, frames.translation * kAngstromsInNanometre});
    }
    // Gradients through a chain of rotations would make training unstable.
    frames.rotation = frames.rotation.detach();
  }

  Structure structure{.single = x,
                      .backbones = Frames::Stack(backbones, 2),
                      .raw_torsions = RawTorsions(at::stack(singles, 2), initial, held),
                      .backbone = backbones.back()};
  const at::Tensor& raw = structure.raw_torsions;
  structure.torsions = raw * raw.square().sum(-1, /*keepdim=*/true).clamp_min(1e-12).rsqrt();
  structure.conformation =
      Conformation::FromTorsions(rows.Own(batch.tensors.at("query")), structure.backbone,
                                 structure.torsions.select(2, -1), &structure.groups);
  return structure;
}

// No layer depends on the torsions of the one before, so all layers' are computed at once.
at::Tensor StructureModule::RawTorsions(const at::Tensor& singles, const at::Tensor& initial,
                                        const Sharding& held) const {
  at::Tensor x = angles_of_single_->forward(singles.relu(), held) +
                 angles_of_initial_->forward(initial.relu(), held).unsqueeze(2);
  for (size_t i = 0; i < angle_layers_.size(); i += 2) {
    x = x + angle_layers_[i + 1]->forward(angle_layers_[i]->forward(x.relu(), held).relu(), held);
  }
  return angles_->forward(x.relu(), held).unflatten(-1, {kTorsions, 2});
}

}  // namespace tessera

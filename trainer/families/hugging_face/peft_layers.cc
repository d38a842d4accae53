#include "trainer/families/hugging_face/peft_layers.h"

#include <ATen/ATen.h>

#include <ranges>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "models/llama/llama.h"

namespace tessera {
namespace {

// Exports a stand-in for each matrix that is filled with the matrix's number. The first row and
// column of each of the family's tensors then show what it is made of.
PeftLayers TraceExport(const Family& family, const LlamaOptions& options) {
  const std::vector<Parameter> parameters = ListParameters(*MakeLlama(options).value());
  TensorMap tensors;
  for (int64_t i = 0; i < std::ssize(parameters); ++i) {
    const std::vector<int64_t>& shape = parameters[i].sharding.whole_shape();
    if (shape.size() != 2 || !parameters[i].name.ends_with(".weight")) continue;
    tensors[parameters[i].name] =
        StoredTensor::Computed(at::kLong, shape, [i](const StoredTensor::Ranges& part) {
          return at::full({part[0].size(), part[1].size()}, i, at::kLong);
        });
  }
  const Conversions steps =
      family.map_tensors != nullptr ? family.map_tensors(options) : Conversions();
  for (const Conversion& step : std::views::reverse(steps)) {
    if (step.to_theirs) step.to_theirs(tensors);
  }
  const auto layer_of = [](const std::string& weight) {
    return std::string(absl::StripSuffix(weight, ".weight"));
  };
  PeftLayers layers;
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor column = tensor.Read({{0, tensor.shape[0]}, {0, 1}})->flatten();
    const at::Tensor edges =
        at::cat({column, tensor.Read({{0, 1}, {0, tensor.shape[1]}})->flatten()});
    PeftLayer layer{
        .module = layer_of(name), .parts = {{}}, .is_legacy = absl::StrContains(name, ".experts.")};
    std::set<int64_t> seen;
    for (const int64_t i : std::span(edges.data_ptr<int64_t>(), edges.numel())) {
      if (!seen.insert(i).second) continue;
      const std::vector<int64_t>& shape = parameters[i].sharding.whole_shape();
      layer.parts[0].push_back({layer_of(parameters[i].name), shape[0]});
      layer.inputs = shape[1];
    }
    // Each group of rows starts over with the first part.
    layer.groups +=
        column.slice(0, 1).eq(column[0]).logical_and(column.diff().ne(0)).sum().item<int64_t>();
    layers.push_back(std::move(layer));
  }
  return layers;
}

// In memory, transformers has all of a block's experts in two tensors, however they are stored.
void AddFusedExperts(const Family& family, const LlamaOptions& options, PeftLayers& layers) {
  for (int64_t block = 0; block < options.layers; ++block) {
    const MoeOptions moe = options.ForLayer(block).moe;
    if (moe.experts == 0) continue;
    const std::string path = absl::StrCat("model.layers.", block);
    const int64_t width = moe.expert_dim.value();
    PeftLayer gate_up{.module = path + ".mlp.experts",
                      .parameter = "gate_up_proj",
                      .inputs = options.dim,
                      .groups = family.interleaves_gates ? width : 1};
    PeftLayer down{.module = gate_up.module, .parameter = "down_proj", .inputs = width};
    for (int64_t i = 0; i < moe.experts; ++i) {
      const std::string expert = absl::StrCat(path, ".block_sparse_moe.experts.", i);
      gate_up.parts.push_back({{expert + ".w1", width}, {expert + ".w3", width}});
      down.parts.push_back({{expert + ".w2", options.dim}});
    }
    layers.insert(layers.end(), {gate_up, down});
  }
}

}  // namespace

PeftLayers PeftLayersOf(const Family& family, const LlamaOptions& options, bool is_wrapped) {
  PeftLayers layers = TraceExport(family, options);
  AddFusedExperts(family, options, layers);
  if (!is_wrapped) return layers;
  PeftLayers wrapped;
  for (const PeftLayer& layer : layers) {
    std::string_view inner = layer.module;
    wrapped.push_back(layer);
    if (absl::ConsumePrefix(&inner, "model.")) {
      wrapped.back().module = absl::StrCat("model.language_model.", inner);
    }
    wrapped.push_back(layer);
    wrapped.back().module = "language_model." + layer.module;
    wrapped.back().is_legacy = true;
    // As a causal language model, transformers loads a Qwen3.5's text model alone.
    wrapped.push_back(layer);
    wrapped.back().is_legacy = true;
  }
  return wrapped;
}

}  // namespace tessera

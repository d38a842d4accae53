#include "trainer/families/hugging_face/conversions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/name_patterns.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {
namespace {

bool MatchesAny(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return Matches(pattern, name); });
}

// A tensor whose new name is taken keeps its old one, for the loader to report.
void RenameAll(const TensorRules& rules, TensorMap& tensors) {
  TensorMap renamed;
  for (auto& [name, tensor] : tensors) {
    const std::string wanted = Apply(rules, name).name;
    renamed[tensors.contains(wanted) || renamed.contains(wanted) ? name : wanted] =
        std::move(tensor);
  }
  tensors = std::move(renamed);
}

// Joins these `rows` of each of the equal groups of rows of `x`.
StoredTensor OfEachGroup(const StoredTensor& x, int64_t groups, Range rows) {
  std::vector<StoredTensor> shares;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = group * (x.shape[0] / groups);
    shares.push_back(Narrowed(x, 0, {first + rows.begin, first + rows.end}));
  }
  return groups == 1 ? shares[0] : Concatenated(shares);
}

void UnfuseExperts(const LlamaOptions& options, TensorMap& tensors) {
  const int64_t experts = options.moe.experts;
  const int64_t width = options.moe.expert_dim.value_or(0);
  for (const std::string& stem : StemsOf(tensors, ".gate_up_proj")) {
    if (!HasShape(tensors, stem + ".gate_up_proj", {experts, 2 * width, options.dim}) ||
        !HasShape(tensors, stem + ".down_proj", {experts, options.dim, width}) ||
        tensors.contains(stem + ".0.gate_proj.weight")) {
      continue;
    }
    const StoredTensor gate_up = Take(tensors, stem + ".gate_up_proj");
    const StoredTensor down = Take(tensors, stem + ".down_proj");
    for (int64_t i = 0; i < experts; ++i) {
      const std::string expert = absl::StrCat(stem, ".", i);
      tensors[expert + ".gate_proj.weight"] = Narrowed(Selected(gate_up, i), 0, {0, width});
      tensors[expert + ".up_proj.weight"] = Narrowed(Selected(gate_up, i), 0, {width, 2 * width});
      tensors[expert + ".down_proj.weight"] = Selected(down, i);
    }
  }
}

}  // namespace

std::vector<std::string> StemsOf(const TensorMap& tensors, const std::string& suffix) {
  std::vector<std::string> stems;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(suffix)) stems.push_back(name.substr(0, name.size() - suffix.size()));
  }
  return stems;
}

StoredTensor Take(TensorMap& tensors, const std::string& name) {
  StoredTensor tensor = std::move(tensors.at(name));
  tensors.erase(name);
  return tensor;
}

bool HasShape(const TensorMap& tensors, const std::string& name,
              const std::vector<int64_t>& shape) {
  return tensors.contains(name) && tensors.at(name).shape == shape;
}

Conversion Renaming(const std::vector<std::pair<std::string, std::string>>& patterns) {
  TensorRules inward;
  TensorRules outward;
  for (const auto& [theirs, ours] : patterns) {
    inward.push_back({theirs, ours});
    outward.push_back({ours, theirs});
  }
  return {[inward](TensorMap& tensors) { RenameAll(inward, tensors); },
          [outward](TensorMap& tensors) { RenameAll(outward, tensors); }};
}

Conversion Dropping(std::vector<std::string> patterns) {
  return {[patterns = std::move(patterns)](TensorMap& tensors) {
    std::erase_if(tensors, [&](const auto& tensor) { return MatchesAny(patterns, tensor.first); });
  }};
}

Conversion Transposing(std::vector<std::string> patterns) {
  const auto transpose = [patterns = std::move(patterns)](TensorMap& tensors) {
    for (auto& [name, tensor] : tensors) {
      if (tensor.shape.size() == 2 && MatchesAny(patterns, name)) tensor = Transposed(tensor);
    }
  };
  return {transpose, transpose};
}

Conversion Splitting(std::string fused, std::vector<std::pair<std::string, int64_t>> parts,
                     int64_t groups) {
  int64_t rows = 0;
  for (const auto& [suffix, size] : parts) rows += size;
  const auto split = [=](TensorMap& tensors) {
    for (const std::string& stem : StemsOf(tensors, fused)) {
      const std::vector<int64_t>& shape = tensors.at(stem + fused).shape;
      if (shape.empty() || shape[0] != rows || tensors.contains(stem + parts[0].first)) continue;
      const StoredTensor whole = Take(tensors, stem + fused);
      for (int64_t first = 0; const auto& [suffix, size] : parts) {
        tensors[stem + suffix] = OfEachGroup(whole, groups, {first, first + size / groups});
        first += size / groups;
      }
    }
  };
  auto join = [fused = std::move(fused), parts = std::move(parts), groups](TensorMap& tensors) {
    for (const std::string& stem : StemsOf(tensors, parts[0].first)) {
      std::vector<StoredTensor> shares(groups * parts.size());
      for (size_t i = 0; i < parts.size(); ++i) {
        const StoredTensor part = Take(tensors, stem + parts[i].first);
        for (int64_t group = 0; group < groups; ++group) {
          shares[group * parts.size() + i] =
              Narrowed(part, 0, SplitRange(part.shape[0], groups, group));
        }
      }
      tensors[stem + fused] = Concatenated(shares);
    }
  };
  return {split, std::move(join)};
}

Conversion ExpertsUnderMlp(const LlamaOptions& options) {
  const Conversion names = Renaming({
      {"*.mlp.experts.*.gate_proj.weight", "*.block_sparse_moe.experts.*.w1.weight"},
      {"*.mlp.experts.*.up_proj.weight", "*.block_sparse_moe.experts.*.w3.weight"},
      {"*.mlp.experts.*.down_proj.weight", "*.block_sparse_moe.experts.*.w2.weight"},
      {"*.mlp.gate.weight", "*.block_sparse_moe.gate.weight"},
      {"*.mlp.gate.e_score_correction_bias", "*.block_sparse_moe.selection_bias"},
      {"*.mlp.shared_experts.*", "*.block_sparse_moe.shared_experts.*"},
  });
  const auto to_ours = [=](TensorMap& tensors) {
    UnfuseExperts(options, tensors);
    names.to_ours(tensors);
  };
  return {to_ours, names.to_theirs};
}

}  // namespace tessera

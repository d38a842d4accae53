#include "models/alphafold/initialization.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/name_patterns.h"
#include "models/layers/linear.h"

namespace tessera {
namespace {

enum class Role : uint8_t {
  kPlain,       // LeCun's variance, 1 / fan-in.
  kBeforeRelu,  // He's, twice that.
  kAttention,   // Glorot's uniform distribution.
  kGate,        // Weights of 0 and a bias of 1, so that the gate starts open.
  kLast,        // 0, so that a residual branch or a head starts by saying nothing.
};

// The first pattern that matches a layer's name decides.
constexpr auto kRoles = std::to_array<std::pair<std::string_view, Role>>({
    {"*.linear_g", Role::kGate},
    {"*.linear_a_g", Role::kGate},
    {"*.linear_b_g", Role::kGate},
    {"*.linear_o", Role::kLast},
    {"*.mha.*", Role::kAttention},
    {"*.global_attention.*", Role::kAttention},
    {"*.tri_mul_*.linear_z", Role::kLast},
    {"*.outer_product_mean.linear_out", Role::kLast},
    {"*_transition.linear_1", Role::kBeforeRelu},
    {"*_transition.linear_2", Role::kLast},
    {"*.template_single_embedder.*", Role::kBeforeRelu},
    {"*.template_pair_embedder.*", Role::kBeforeRelu},
    {"*.ipa.linear_out", Role::kLast},
    {"*.linear_3", Role::kLast},
    {"*.transition.*", Role::kBeforeRelu},
    {"*.bb_update.*", Role::kLast},
    {"*.angle_resnet.layers.*.linear_1", Role::kBeforeRelu},
    {"*.angle_resnet.layers.*", Role::kLast},
    {"aux_heads.plddt.*", Role::kBeforeRelu},
    {"aux_heads.*", Role::kLast},
    {"*", Role::kPlain},
});

Init WeightInit(Role role, const std::vector<int64_t>& shape, bool zero_init) {
  if (zero_init && (role == Role::kGate || role == Role::kLast)) return {};
  const auto fan_in = static_cast<double>(shape[1]);
  if (role == Role::kAttention) {
    return {0, std::sqrt(2 / (fan_in + static_cast<double>(shape[0]))),
            Init::Distribution::kUniform};
  }
  return {0, std::sqrt((role == Role::kBeforeRelu ? 2 : 1) / fan_in),
          Init::Distribution::kTruncatedNormal};
}

}  // namespace

void UsePapersInitialization(const torch::nn::Module& model, bool zero_init) {
  for (const auto& module : model.named_modules("", /*include_self=*/false)) {
    auto* const linear = dynamic_cast<LinearBase*>(module.value().get());
    if (linear == nullptr) continue;
    const Role role = std::ranges::find_if(kRoles, [&](const auto& rule) {
                        return Matches(rule.first, module.key());
                      })->second;
    linear->SetInit("weight",
                    WeightInit(role, ListParameters(*linear)[0].sharding.whole_shape(), zero_init));
    if (role == Role::kGate) linear->SetInit("bias", {.mean = 1});
  }
}

}  // namespace tessera

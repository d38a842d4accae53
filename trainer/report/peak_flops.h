// The ceilings against which model FLOPs utilisation is measured.
#pragma once

#include <optional>
#include <string_view>

namespace tessera {

// Dense bfloat16 FLOPs a second of a GPU, by the name that its driver gives.
std::optional<double> PeakBFloat16Flops(std::string_view gpu);

}  // namespace tessera

#include "trainer/report/peak_flops.h"

#include <utility>

#include "absl/strings/match.h"

namespace tessera {

std::optional<double> PeakBFloat16Flops(std::string_view gpu) {
  if (absl::StrContains(gpu, "MIG")) return std::nullopt;
  // NVIDIA's nominal figures, without sparsity. The first match counts.
  for (const auto& [name, teraflops] : {std::pair{" A100", 312},
                                        {" H100 PCIe", 756},
                                        {" H100 NVL", 835},
                                        {" H100", 989},
                                        {" H200 NVL", 835},
                                        {" H200", 989},
                                        {" B200", 2250},
                                        {" L40S", 362}}) {
    if (absl::StrContains(gpu, name)) return teraflops * 1e12;
  }
  return std::nullopt;
}

}  // namespace tessera

// Reads and writes LoRA adapters as the folders of Hugging Face's PEFT.
//
// transformers fuses some layers that Tessera keeps apart, such as Phi-3's q, k and v, and the
// gates and ups of all experts. Their adapters are joined into one of a higher rank, and split
// again.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

// A linear layer of transformers' model, or one weight of all its experts.
struct PeftLayer {
  struct Part {
    std::string layer;  // Tessera's name.
    int64_t outputs = 0;
  };

  std::string module;
  std::string parameter;  // For experts: their tensor in the module, such as "gate_up_proj".
  int64_t inputs = 0;
  // For each expert, or once for a plain layer: the layers whose outputs make up this one's.
  std::vector<std::vector<Part>> parts;
  int64_t groups = 1;      // Of the outputs. Each group has its share of every part in turn.
  bool is_legacy = false;  // A name from older versions of transformers, which is only read.
};
// A layer that is not listed has the same name on both sides. The layers of one module must come
// in the order of its parameters.
using PeftLayers = std::vector<PeftLayer>;

struct Adapter {
  int64_t rank = 0;
  double alpha = 0;
  StoredTensors factors;  // Named as in adapters.h.
};

// The base model that an adapter names: a folder or a hub id. Either field may be empty.
struct BaseName {
  std::string name;
  std::string revision;
};

bool IsPeftFolder(const std::filesystem::path& folder);
absl::StatusOr<BaseName> ReadBaseName(const std::filesystem::path& folder);

// Reads the adapter into memory, with the same update but one rank for all layers. A `rank` or
// `alpha` above 0 is adopted, and it is an error if that rank is too small.
absl::StatusOr<Adapter> ReadPeftFolder(const std::filesystem::path& folder,
                                       const PeftLayers& layers, int64_t rank, double alpha);

// Like WriteModelFolder. Of `files`, the model's config is left out.
absl::Status WritePeftFolder(const std::filesystem::path& folder, const Adapter& adapter,
                             const PeftLayers& layers, const BaseName& base, at::ScalarType dtype,
                             SideFiles files);

}  // namespace tessera

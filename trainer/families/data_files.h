// Which files a config names for training or validation, and how they are mixed, whatever they
// hold.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

// What is read as one source.
struct FileLists {
  std::vector<config::Source>
      lists;           // With their patterns expanded. None stands for the built-in data.
  uint64_t seed = 0;   // Each part of a mixture has its own.
  std::string remark;  // For the description.
};

using Sources = std::vector<std::unique_ptr<BatchSource>>;
using OpenParts = std::function<absl::StatusOr<Sources>(const std::vector<FileLists>&)>;

// `open` gets the parts of the mixture, and makes a source of each. The result is null if there is
// nothing to validate on.
Registry::SourceOrError MixSources(const SourceRequest& request, const OpenParts& open);

// The training files that can be found.
std::vector<std::string> FindTrainingFiles(const config::Data& data);

}  // namespace tessera

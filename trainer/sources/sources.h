// Which files a config names for training or validation, and how they are mixed, whatever they
// hold.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

// What is read as one source.
struct FileLists {
  std::vector<config::Source>
      lists;            // With their patterns expanded. None stands for the built-in data.
  uint64_t seed = 0;    // Each part of a mixture has its own.
  std::string warning;  // For the description.
};

// Calls `open` for each part of the mixture. Null if there is nothing to validate on.
Registry::SourceOrError MixSources(
    const SourceRequest& request,
    const std::function<Registry::SourceOrError(const FileLists&)>& open);

}  // namespace tessera

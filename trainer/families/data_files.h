// Finds the files that a config names for training or validation, and mixes their sources by
// weight. Tokens and alignments both use it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

// The files of one part of a mixture, which are read as one source.
struct FileLists {
  std::vector<config::Source>
      lists;  // With their glob patterns expanded. An empty vector stands for the built-in data.
  uint64_t seed = 0;   // Each part of a mixture has its own.
  std::string remark;  // Appended to the source's description.
};

using Sources = std::vector<std::unique_ptr<BatchSource>>;
using OpenParts = std::function<absl::StatusOr<Sources>(const std::vector<FileLists>&)>;

// Returns the request's mixture. `open` receives its parts, and returns a source for each. The
// result is null if the request is for validation and there is no validation data.
Registry::SourceOrError MixSources(const SourceRequest& request, const OpenParts& open);

// Checks that no validation file is also a training file, as a pattern such as "*.txt" easily
// matches both. If the overlap is allowed, returns a remark on it.
absl::StatusOr<std::string> CheckHeldOut(const std::vector<std::string>& held_out,
                                         const SourceRequest& request);

// The training files, without those of any source whose patterns cannot be expanded.
std::vector<std::string> FindTrainingFiles(const config::Data& data);

}  // namespace tessera

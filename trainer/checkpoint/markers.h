// The ways in which users show that they want to keep a checkpoint.
#pragma once

#include <filesystem>
#include <set>

namespace tessera {

class Markers {
 public:
  // Looks for symbolic links in the folder of checkpoints, in those beside it, in the two above it,
  // and in the working folder.
  explicit Markers(const std::filesystem::path& folder);

  // Whether such a link leads to or into the checkpoint, or a tag such as NAME.keep stands beside
  // it, or it holds a file that its manifest does not list, or a link, or is partly read-only.
  bool Has(const std::filesystem::path& checkpoint) const;

 private:
  std::set<std::filesystem::path> linked_;  // Where links lead, and the folders around those.
  std::set<std::filesystem::path> tagged_;  // What the names of the tags begin with.
};

}  // namespace tessera

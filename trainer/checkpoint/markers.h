// Detects the marks by which users show that a checkpoint must not be pruned: symbolic links, tag
// files, added files and read-only permissions.
#pragma once

#include <filesystem>
#include <set>

namespace tessera {

class Markers {
 public:
  // Looks for symbolic links in `folder` (the checkpoint directory), its siblings, its parent and
  // grandparent, and the working directory. Looks for tag files in `folder`.
  explicit Markers(const std::filesystem::path& folder);

  // Whether the checkpoint is marked: a link points to it or to a file in it, a tag file such as
  // NAME.keep is beside it, it holds a link or a file that its manifest does not list, or it or one
  // of its files is read-only.
  bool Has(const std::filesystem::path& checkpoint) const;

 private:
  std::set<std::filesystem::path> linked_;  // Link targets, and their parent folders.
  std::set<std::filesystem::path> tagged_;  // The prefixes of the tag files' names.
};

}  // namespace tessera

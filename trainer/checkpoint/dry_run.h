// A trial save that writes no tensor data. It detects early what would make a real save fail: too
// little space or too few inodes, a quota, a folder that is not shared, or broken locks or renames.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "parallel/group.h"
#include "trainer/checkpoint/directory.h"

namespace tessera {

struct DryRun {
  // A collective. `directory` is non-null on the first rank only. Leaves no files behind. Returns
  // kFailedPrecondition if the ranks must share the folder and do not.
  absl::Status Run(const Group& group, CheckpointDirectory* directory) const;

  std::filesystem::path folder;
  int64_t own_bytes = 0;  // The size of this rank's file.
  bool is_shared = true;  // Whether every rank writes.
  bool is_locked = true;
};

}  // namespace tessera

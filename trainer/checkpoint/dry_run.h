// Goes through the motions of a save without its bytes, to find early what would make one fail.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "parallel/group.h"
#include "trainer/checkpoint/directory.h"

namespace tessera {

struct DryRun {
  // A collective, in which the first rank has the `shelf`. It leaves nothing behind. The error is
  // kFailedPrecondition if the ranks must share the folder and do not.
  absl::Status Run(const Group& group, CheckpointDirectory* directory) const;

  std::filesystem::path folder;
  int64_t own_bytes = 0;  // Of this rank's file.
  bool is_shared = true;  // Whether every rank writes.
  bool is_locked = true;
};

}  // namespace tessera

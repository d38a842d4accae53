// The command `train`. Every rank runs it, and gets the same status.
#pragma once

#include "absl/status/status.h"
#include "trainer/commands/invocation.h"

namespace tessera {

// The error is kCancelled if it stopped early, and can be resumed.
absl::Status Train(const Invocation& call);

}  // namespace tessera

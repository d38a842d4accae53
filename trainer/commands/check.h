// The command `check`: holds this machine's kernels and collectives to their references, and
// measures their rates.
#pragma once

#include "absl/status/status.h"
#include "trainer/commands/invocation.h"

namespace tessera {

absl::Status Check(const Invocation& call);

}  // namespace tessera

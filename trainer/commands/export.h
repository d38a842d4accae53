// The command `export`. Every rank runs it, and gets the same status.
#pragma once

#include "absl/status/status.h"
#include "trainer/commands/invocation.h"

namespace tessera {

absl::Status Export(const Invocation& call);

}  // namespace tessera

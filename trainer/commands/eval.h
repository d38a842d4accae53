// The command `eval`. Every rank runs it, and gets the same status.
#pragma once

#include "absl/status/status.h"
#include "trainer/commands/invocation.h"

namespace tessera {

absl::Status Eval(const Invocation& call);

}  // namespace tessera

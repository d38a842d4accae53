// The commands `train` and `eval`. Every rank runs them, and gets the same status.
#pragma once

#include <absl/status/status.h>

#include "trainer/commands/invocation.h"

namespace tessera {

absl::Status Train(const Invocation& call);
absl::Status Eval(const Invocation& call);

}  // namespace tessera

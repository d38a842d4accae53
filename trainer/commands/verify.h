// The command `verify`: checks that a layout gives the gradients of one rank, or of another layout,
// and that its dtypes and kernels give those of float64.
#pragma once

#include "absl/status/status.h"
#include "trainer/commands/invocation.h"

namespace tessera {

// Every rank runs it, and gets the same status. The first holds both sides' whole gradients.
absl::Status Verify(const Invocation& call);

}  // namespace tessera

// Shape rules and costs for ATen ops on the meta device. PyTorch implements most of its meta
// kernels in Python, so libtorch alone lacks them.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tessera {

// While an AtenRules lives, the calling thread's ops on meta tensors return results of the right
// shapes, and charge their cost to the current Simulation. An op that needs values, or has no rule,
// throws c10::NotImplementedError. The first instance also permanently allows set_data with a meta
// tensor on any parameter in the process.
class AtenRules {
 public:
  AtenRules();

 private:
  c10::impl::IncludeDispatchKeyGuard guard_;
};

}  // namespace tessera

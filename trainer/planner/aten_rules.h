// Shapes and costs of libtorch's own operations on the meta device. It has most of its shape rules
// only in Python.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tessera {

// While one lives, the calling thread's operations on meta tensors give results of the right
// shapes, and pay the current Simulation. One that needs values, or has no rule, throws
// c10::NotImplementedError. The first also lets any parameter of the process take on meta data.
class AtenRules {
 public:
  AtenRules();

 private:
  c10::impl::IncludeDispatchKeyGuard guard_;
};

}  // namespace tessera

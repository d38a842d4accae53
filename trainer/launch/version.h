// What this build is.
#pragma once

#include <string>

namespace tessera {

// Such as "0.1.0 with libtorch 2.10.0".
std::string Version();

// Such as "shared memory, Gloo".
std::string BuiltInBackends();

}  // namespace tessera

// While it is on, libtorch throws wherever this process would wait for a GPU.
#pragma once

namespace tessera {

void ForbidGpuWaits(bool on);

}  // namespace tessera

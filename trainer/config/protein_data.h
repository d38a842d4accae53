#pragma once

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

// The source of alignments that `data` describes.
Registry::SourceOrError ProteinsFrom(const config::Data& data, const SourceRequest& request);

}  // namespace tessera

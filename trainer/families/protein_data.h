// Opens the BatchSource of protein alignments that a config's `data` describes.
#pragma once

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

Registry::SourceOrError ProteinsFrom(const config::Data& data, const SourceRequest& request);

}  // namespace tessera

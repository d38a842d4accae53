// A config's Evoformer as the plain struct that the model takes.
#pragma once

#include "configs/config.pb.h"
#include "models/evoformer/options.h"

namespace tessera {

EvoformerOptions EvoformerOptionsFrom(const config::Evoformer& evoformer);

}  // namespace tessera

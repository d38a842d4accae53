// A config's Llama as the plain struct that the model takes.
#pragma once

#include "configs/config.pb.h"
#include "models/llama/options.h"

namespace tessera {

LlamaOptions LlamaOptionsFrom(const config::Llama& llama);

}  // namespace tessera

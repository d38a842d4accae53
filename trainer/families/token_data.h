// The source of tokens that a config's `data` describes.
#pragma once

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

Registry::SourceOrError TokensFrom(const config::Data& data, const SourceRequest& request);

// Whether any training file has chats, by the names beside it. It opens no file, so `plan` can ask.
bool TrainsOnChats(const config::Data& data);

}  // namespace tessera

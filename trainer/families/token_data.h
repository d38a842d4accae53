// Opens the BatchSource of tokens that a config's `data` describes.
#pragma once

#include "configs/config.pb.h"
#include "trainer/registry.h"

namespace tessera {

Registry::SourceOrError TokensFrom(const config::Data& data, const SourceRequest& request);

// Whether any training file holds chats, judged by the names of its sidecar files. It opens no
// file, so `plan` can call it.
bool TrainsOnChats(const config::Data& data);

}  // namespace tessera

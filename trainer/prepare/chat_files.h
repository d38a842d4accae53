// The chat template and the stop tokens among a model's side files, as transformers reads them.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "trainer/checkpoint/model_folder.h"

namespace tessera {

// Makes `text` the only chat template.
void SetChatTemplate(SideFiles& files, const std::string& text);

// The tokens at which generation stops.
std::set<int64_t> StopTokens(const SideFiles& files);
void AddStopTokens(SideFiles& files, const std::set<int64_t>& ids);

}  // namespace tessera

// The files beside a file of tokens that hold its label mask, and where its examples start.
//
//   NAME.npy          NAME.mask.npy       NAME.starts.npy       As //tools:tokenize writes them.
//   token_ids_X.npy   labels_mask_X.npy   token_ids_X.csv.gz    As OLMo-core reads them.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

// Whether a file of this name goes with a file of tokens, and holds none itself.
bool IsSidecar(const std::string& name);

// The .idx of a .bin, if there is one.
std::optional<std::string> FindMegatronIndex(const std::string& name,
                                             const TokenFileOptions& options);

// As TokenFile::has_chats, from the names of the files alone.
bool HasChatSidecars(const std::string& given, const TokenFileOptions& options);

absl::Status AddSidecars(TokenFile& file, const TokenFileOptions& options);

}  // namespace tessera

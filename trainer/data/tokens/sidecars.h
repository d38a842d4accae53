// Sidecars: the files beside a token file that hold its label mask and its examples' start offsets.
//
//   NAME.npy          NAME.mask.npy       NAME.starts.npy       As `tokenize` writes them.
//   token_ids_X.npy   labels_mask_X.npy   token_ids_X.csv.gz    As OLMo-core reads them.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "trainer/data/tokens/token_file.h"
#include "trainer/data/tokens/token_info.h"

namespace tessera {

// Whether `name` is that of a sidecar (or a Megatron index), rather than of a token file.
bool IsSidecar(const std::string& name);

// The .idx of a .bin, if there is one.
std::optional<std::string> FindMegatronIndex(const std::string& name,
                                             const TokenFileOptions& options);

// Predicts TokenFile::has_chats for the token file `given`, from file names alone.
bool HasChatSidecars(const std::string& given, const TokenFileOptions& options);

// Reads the NAME.info.json of a token file, if it has one.
absl::StatusOr<std::optional<TokenInfo>> FindTokenInfo(const std::string& name,
                                                       const TokenFileOptions& options);

// Sets the file's mask, examples and `has_pairs` from whichever sidecars exist.
absl::Status AddSidecars(TokenFile& file, const TokenFileOptions& options);

}  // namespace tessera

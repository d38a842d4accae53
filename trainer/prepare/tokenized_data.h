// Tokenizes the files of a config's `data` that are not tokens yet, and finds out what all of them
// hold.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/world.h"
#include "trainer/checkpoint/model_folder.h"

namespace tessera {

// What is known of the token files that `tokenize` wrote. Other files count for nothing.
struct DataSummary {
  int64_t training_tokens = 0;
  int64_t longest_example = 0;           // Among chats and pairs. 0 if there are none.
  std::optional<int64_t> shortest_text;  // The tokens of the smallest file of plain text.
  std::string example;
  std::string tokenized;  // Describes the files that were tokenized, if any were.
};

struct TokenizeOptions {
  bool trains = true;  // If false, the training files are needed only for `validation_share`.
  // If true, the side files are a checkpoint's, which has the chat template in case its file is
  // gone.
  bool is_own_run = false;
};

// Replaces the untokenized files in `data` by token files from the cache. The model's `side_files`
// supply the tokenizer, and get the data's chat template and the tokens that end its turns, so that
// an export has them. A collective.
absl::StatusOr<DataSummary> TokenizeData(World& world, config::Data& data, SideFiles& side_files,
                                         const TokenizeOptions& options);

}  // namespace tessera

// Runs the Python helpers, which download and tokenize. tools/tokenizing/for_trainer.py lists the
// requests.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "parallel/group.h"
#include "trainer/checkpoint/model_folder.h"

namespace tessera {

// The first rank runs the helper, and all ranks get its reply. The files of `tokenizer`, if there
// are any, are passed as the request's "tokenizer". A collective, which does not time out however
// long the helper takes. The error is kCancelled if a signal has asked a rank to stop.
absl::StatusOr<Json> AskHelper(const Group& group, const Json& request,
                               const SideFiles& tokenizer = {});

// Replaces this process by the `tokenize` command. Returns only if that fails.
absl::Status ExecTokenize(std::span<const std::string> arguments);

}  // namespace tessera

// A decoder-only transformer, built from options for each layer. By default it is Hugging Face's
// LlamaForCausalLM. Its parameters have that model's names, and its experts those of Mixtral.
//
// A batch holds "tokens" and "targets", both [batch, sequence]. The main loss term,
// "cross_entropy", is the mean over the targets that are not kIgnoredTarget. A batch of packed
// examples also holds "positions", which count from 0 in each example. No token then attends beyond
// its own example.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "models/llama/options.h"
#include "models/model.h"

namespace tessera {

// Builds the model. Its stages are the embedding, each block, and the final norm with the output
// layer and the loss.
absl::StatusOr<std::shared_ptr<Model>> MakeLlama(const LlamaOptions& options,
                                                 const ModelLayout& layout = {});

}  // namespace tessera

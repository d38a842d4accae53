// Opens the BatchSource of proteins that a config's `data` describes.
#pragma once

#include <optional>

#include "configs/config.pb.h"
#include "models/alphafold/options.h"
#include "trainer/data/protein/samples.h"
#include "trainer/registry.h"

namespace tessera {

// The samples are for an AlphaFold of these options, or without any for an Evoformer.
Registry::SourceOrError ProteinsFrom(const SourceRequest& request,
                                     const std::optional<AlphaFoldOptions>& alphafold = {});

absl::Status CheckProteinData(const config::Data& data, bool is_for_alphafold);

// How that model reads files, and its samples for validation from proteins that have at most
// `max_templates` templates.
ReadOptions ReadOptionsFor(const config::Data& data,
                           const std::optional<AlphaFoldOptions>& alphafold);
SampleOptions SampleOptionsFor(const config::Data& data,
                               const std::optional<AlphaFoldOptions>& alphafold,
                               int64_t max_templates);

}  // namespace tessera

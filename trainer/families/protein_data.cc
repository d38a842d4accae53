#include "trainer/families/protein_data.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "parallel/bounds.h"
#include "parallel/status.h"
#include "trainer/data/protein/protein_source.h"
#include "trainer/data/protein/synthetic.h"
#include "trainer/families/data_files.h"

namespace tessera {
namespace {

absl::StatusOr<Proteins> OpenPart(const FileLists& part, const SourceRequest& request,
                                  const std::optional<AlphaFoldOptions>& alphafold) {
  std::vector<std::string> files;
  for (const config::Source& source : part.lists) {
    files.insert(files.end(), source.files().begin(), source.files().end());
  }
  const ReadOptions options = ReadOptionsFor(*request.data, alphafold);
  TESSERA_ASSIGN_OR_RETURN(Proteins proteins, files.empty()
                                                  ? SyntheticProtein(request.validation, options)
                                                  : OpenProteins(files, options));
  if (!part.remark.empty()) absl::StrAppend(&proteins.description, " (", part.remark, ")");
  const config::Alignments& alignments = request.data->alignments();
  const bool hides =
      proteins.may_have_relatives && alignments.sequences() > 1 && alignments.hidden_fraction() > 0;
  if (!proteins.has_structures && !hides) {
    return BadInput("There is nothing to predict in ", proteins.description,
                    ": no structure, and no residue to hide outside the query.");
  }
  // Its structure module would stay as it starts, and `predict` would give nonsense.
  if (alphafold && !proteins.has_structures)
    absl::StrAppend(&proteins.description, " with no structures");
  return proteins;
}

}  // namespace

absl::Status CheckProteinData(const config::Data& data, bool is_for_alphafold) {
  for (const auto& [field, is_set] :
       {std::pair{"data.pack", data.pack()},
        {"data.truncate", data.truncate()},
        {"data.split", data.split()},
        {"data.token_dtype", data.has_token_dtype()},
        {"sources.token_dtype",
         std::ranges::any_of(data.sources(), &config::Source::has_token_dtype)}}) {
    if (is_set) return BadInput(field, " is for tokens, but this model reads alignments.");
  }
  constexpr int64_t kMax = 1 << 14;  // Far beyond what memory allows.
  const config::Alignments& alignments = data.alignments();
  for (const auto& [field, value] :
       {std::pair{"data.sequence_length", data.sequence_length()},
        {"alignments.sequences", alignments.sequences()},
        {"alignments.extra_sequences", alignments.extra_sequences()},
        {"alignments.validation_draws", alignments.validation_draws()}}) {
    if (value < 1 || value > kMax) {
      return BadInput(field, " is ", value, ", but for alignments must be from 1 to ", kMax, ".");
    }
  }
  TESSERA_RETURN_IF_ERROR(CheckBounds({
      {"alignments.max_templates", alignments.max_templates(), 0, 100},
      {"alignments.deleted_blocks", alignments.deleted_blocks(), 0, 100},
      {"alignments.reader_version", alignments.reader_version(), is_for_alphafold ? 2 : 1, 2},
  }));
  // A stored config has the defaults written out, so only other values count as set.
  const config::Alignments& usual = config::Alignments::default_instance();
  for (const auto& [field, is_set] :
       {std::pair{"extra_sequences", alignments.extra_sequences() != usual.extra_sequences()},
        {"max_templates", alignments.max_templates() != usual.max_templates()},
        {"deleted_blocks", alignments.deleted_blocks() != usual.deleted_blocks()}}) {
    if (is_set && !is_for_alphafold)
      return BadInput("alignments.", field, " is for model.alphafold.");
  }
  return CheckEach({{"alignments.hidden_fraction", alignments.hidden_fraction()}}, "from 0 to 1",
                   [](double fraction) { return fraction >= 0 && fraction <= 1; });
}

ReadOptions ReadOptionsFor(const config::Data& data,
                           const std::optional<AlphaFoldOptions>& alphafold) {
  return {.version = data.alignments().reader_version(),
          .all_atoms = alphafold.has_value(),
          .templates = alphafold && alphafold->template_stack.blocks > 0 &&
                       data.alignments().max_templates() > 0};
}

SampleOptions SampleOptionsFor(const config::Data& data,
                               const std::optional<AlphaFoldOptions>& alphafold,
                               int64_t max_templates) {
  const config::Alignments& alignments = data.alignments();
  SampleOptions options{alignments.sequences(), data.sequence_length(),
                        alignments.hidden_fraction()};
  if (!alphafold) return options;
  options.alphafold = {
      .passes = alphafold->recycles + 1,
      .extra_sequences = alphafold->extra_msa.blocks > 0 ? alignments.extra_sequences() : 0,
      .templates = std::min(max_templates, alignments.max_templates())};
  return options;
}

Registry::SourceOrError ProteinsFrom(const SourceRequest& request,
                                     const std::optional<AlphaFoldOptions>& alphafold) {
  const config::Data& data = *request.data;
  TESSERA_RETURN_IF_ERROR(CheckProteinData(data, alphafold.has_value()));
  return MixSources(request, [&](const std::vector<FileLists>& parts) -> absl::StatusOr<Sources> {
    std::vector<Proteins> all;
    int64_t max_templates = 0;  // The parts of a mixture must have samples of one shape.
    for (const FileLists& part : parts) {
      TESSERA_ASSIGN_OR_RETURN(all.emplace_back(), OpenPart(part, request, alphafold));
      max_templates = std::max(max_templates, all.back().max_templates);
    }
    ProteinSourceOptions options{
        .samples = SampleOptionsFor(data, alphafold, max_templates),
        .draws = request.validation ? data.alignments().validation_draws() : 1,
        .shuffle = data.shuffle() && !request.validation};
    if (auto& own = options.samples.alphafold; own && !request.validation) {
      own->deleted_blocks = data.alignments().deleted_blocks();
      own->draws_templates = true;
    }
    Sources sources;
    for (size_t i = 0; i < parts.size(); ++i) {
      options.samples.seed = parts[i].seed;
      sources.push_back(MakeProteinSource(std::move(all[i]), options));
    }
    return sources;
  });
}

}  // namespace tessera

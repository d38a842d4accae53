#include "trainer/families/protein_data.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/data/protein/protein_source.h"
#include "trainer/data/protein/synthetic.h"
#include "trainer/families/data_files.h"

namespace tessera {
namespace {

absl::Status Check(const config::Data& data) {
  for (const auto& [field, is_set] :
       {std::pair{"data.pack", data.pack()},
        {"data.truncate", data.truncate()},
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
        {"alignments.validation_draws", alignments.validation_draws()}}) {
    if (value < 1 || value > kMax) {
      return BadInput(field, " is ", value, ", but for alignments must be from 1 to ", kMax, ".");
    }
  }
  const double fraction = alignments.hidden_fraction();
  if (std::isnan(fraction) || fraction < 0 || fraction > 1) {
    return BadInput("alignments.hidden_fraction is ", fraction, ", but must be from 0 to 1.");
  }
  return absl::OkStatus();
}

Registry::SourceOrError OpenPart(const FileLists& part, const config::Data& data, bool validation) {
  std::vector<std::string> files;
  for (const config::Source& source : part.lists) {
    files.insert(files.end(), source.files().begin(), source.files().end());
  }
  TESSERA_ASSIGN_OR_RETURN(Proteins proteins,
                           files.empty() ? SyntheticProtein(validation) : OpenProteins(files));
  if (!part.remark.empty()) absl::StrAppend(&proteins.description, " (", part.remark, ")");
  const config::Alignments& alignments = data.alignments();
  const bool hides =
      proteins.may_have_relatives && alignments.sequences() > 1 && alignments.hidden_fraction() > 0;
  if (!proteins.has_structures && !hides) {
    return BadInput("There is nothing to predict in ", proteins.description,
                    ": no structure, and no residue to hide outside the query.");
  }
  return MakeProteinSource(std::move(proteins),
                           {.sequences = alignments.sequences(),
                            .residues = data.sequence_length(),
                            .hidden_fraction = alignments.hidden_fraction(),
                            .draws = validation ? alignments.validation_draws() : 1,
                            .seed = part.seed,
                            .shuffle = data.shuffle() && !validation});
}

}  // namespace

Registry::SourceOrError ProteinsFrom(const config::Data& data, const SourceRequest& request) {
  TESSERA_RETURN_IF_ERROR(Check(data));
  return MixSources(request, [&](const std::vector<FileLists>& parts) -> absl::StatusOr<Sources> {
    Sources sources;
    for (const FileLists& part : parts) {
      TESSERA_ASSIGN_OR_RETURN(sources.emplace_back(), OpenPart(part, data, request.validation));
    }
    return sources;
  });
}

}  // namespace tessera

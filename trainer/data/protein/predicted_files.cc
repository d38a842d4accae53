#include "trainer/data/protein/predicted_files.h"

#include <ATen/ATen.h>

#include <gemmi/resinfo.hpp>
#include <gemmi/to_cif.hpp>
#include <gemmi/to_mmcif.hpp>
#include <gemmi/to_pdb.hpp>
#include <ostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "models/alphafold/residues.h"
#include "models/evoformer/features.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// It is a PDB file's title, which is in upper case, and the name in an mmCIF file's first line.
constexpr const char* kSignature = "PREDICTED_BY_TESSERA";

std::string SuffixOf(const std::filesystem::path& file) {
  return absl::AsciiStrToLower(file.extension().string());
}

gemmi::Structure ToGemmi(const std::string& query, const PredictedStructure& predicted) {
  // PDB has room for three decimals, and mmCIF gets the same.
  const at::Tensor all_atoms = predicted.atoms.to(at::kDouble).round(/*decimals=*/3);
  const at::Tensor all_plddt = predicted.plddt.to(at::kFloat);
  const auto atoms = all_atoms.accessor<double, 3>();
  const auto plddt = all_plddt.accessor<float, 1>();
  gemmi::Structure structure;
  structure.name = kSignature;
  structure.info["_struct.title"] = kSignature;
  gemmi::Chain& chain = structure.models.emplace_back(1).chains.emplace_back("A");
  for (int i = 0; i < std::ssize(query); ++i) {
    gemmi::Residue& residue = chain.residues.emplace_back();
    residue.name = gemmi::expand_one_letter(kResidueLetters[query[i]], gemmi::ResidueKind::AA);
    residue.seqid = {i + 1, ' '};
    residue.label_seq = i + 1;
    residue.het_flag = 'A';
    residue.entity_type = gemmi::EntityType::Polymer;
    const std::vector<std::string>& names = AtomNames(query[i]);
    for (int64_t j = 0; j < std::ssize(names); ++j) {
      if (query[i] == kUnknownResidue && j != kAlphaCarbon) continue;
      gemmi::Atom& atom = residue.atoms.emplace_back();
      atom.name = names[j];
      atom.element = gemmi::Element(names[j].substr(0, 1));
      atom.pos = {atoms[i][j][0], atoms[i][j][1], atoms[i][j][2]};
      atom.b_iso = plddt[i];
    }
    residue.subchain = chain.name;
  }
  gemmi::Entity& entity = structure.entities.emplace_back("1");
  entity.entity_type = gemmi::EntityType::Polymer;
  entity.polymer_type = gemmi::PolymerType::PeptideL;
  entity.subchains = {chain.name};
  for (const gemmi::Residue& residue : chain.residues) entity.full_sequence.push_back(residue.name);
  return structure;
}

}  // namespace

bool IsStructureFile(const std::filesystem::path& file) {
  const std::string suffix = SuffixOf(file);
  return suffix == ".cif" || suffix == ".mmcif" || suffix == ".pdb";
}

absl::Status CheckMayWrite(const std::filesystem::path& file) {
  if (!Exists(file) || HasSignature(file, kSignature)) return absl::OkStatus();
  return BadInput(file.string(), " exists, and is no prediction of Tessera's. It is not replaced.");
}

absl::Status WriteStructure(const std::filesystem::path& file, const std::string& query,
                            const PredictedStructure& structure) {
  const gemmi::Structure converted = ToGemmi(query, structure);
  return WriteOwnFile(file, kSignature, [&](std::ostream& stream) {
    if (SuffixOf(file) == ".pdb") return gemmi::write_pdb(converted, stream);
    gemmi::MmcifOutputGroups groups(/*all=*/true);
    groups.auth_all = true;  // Biopython and others need the authors' names too.
    gemmi::cif::write_cif_to_stream(stream, gemmi::make_mmcif_document(converted, groups));
  });
}

absl::Status WriteAlignedError(const std::filesystem::path& file,
                               const PredictedStructure& structure) {
  const at::Tensor all = structure.aligned_error.to(at::kFloat);
  const auto errors = all.accessor<float, 2>();
  // Number by number, as a long protein has millions.
  return WriteOwnFile(file, kSignature, [&](std::ostream& stream) {
    stream << absl::StreamFormat(
        R"([{"source": "%s", "ptm": %.4f, "max_predicted_aligned_error": %g, )"
        R"("predicted_aligned_error": [)",
        kSignature, structure.tm_score.item<double>(), kMaxAlignedError);
    for (int64_t i = 0; i < errors.size(0); ++i) {
      for (int64_t j = 0; j < errors.size(1); ++j) {
        stream << absl::StreamFormat("%s%.2f", j == 0 ? "\n[" : ",", errors[i][j]);
      }
      stream << (i + 1 < errors.size(0) ? "]," : "]");
    }
    stream << "\n]}]\n";
  });
}

}  // namespace tessera

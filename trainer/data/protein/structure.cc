#include "trainer/data/protein/structure.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <exception>
#include <gemmi/align.hpp>
#include <gemmi/mmcif.hpp>
#include <gemmi/pdb.hpp>
#include <gemmi/polyheur.hpp>
#include <gemmi/read_cif.hpp>
#include <gemmi/resinfo.hpp>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "models/alphafold/residues.h"
#include "models/evoformer/features.h"
#include "parallel/status.h"
#include "trainer/data/lines.h"

namespace tessera {
namespace {

constexpr size_t kMaxBytes = size_t{1} << 30;

// For each column of the query, its residue in the chain, or null.
using Matches = std::vector<const gemmi::Residue*>;

// A modified residue counts as the one that it derives from.
char CodeOf(const std::string& name) {
  const auto letter =
      static_cast<char>(std::toupper(gemmi::find_tabulated_residue(name).one_letter_code));
  return static_cast<char>(ResidueOf(letter).value_or(kUnknownResidue));
}

void UseStandardAtomNames(gemmi::Residue& residue) {
  for (gemmi::Atom& atom : residue.atoms) {
    if (atom.name == "OT1" || atom.name == "OC1") atom.name = "O";
    if (atom.name == "CD" && residue.name == "ILE") atom.name = "CD1";
    if (atom.name == "SE" && residue.name == "MSE") atom.name = "SD";
  }
}

// Force fields name a residue after its protonation, and a few atoms in their own way.
void UseStandardNames(gemmi::Structure& structure) {
  static const auto* const standard = new std::map<std::string, std::string>{
      {"HID", "HIS"}, {"HIE", "HIS"}, {"HIP", "HIS"}, {"HSD", "HIS"},
      {"HSE", "HIS"}, {"HSP", "HIS"}, {"CYX", "CYS"}, {"CYM", "CYS"},
      {"ASH", "ASP"}, {"GLH", "GLU"}, {"LYN", "LYS"}, {"ARN", "ARG"}};
  const auto rename = [&](std::string& name) {
    if (const auto known = standard->find(name); known != standard->end()) name = known->second;
  };
  for (gemmi::Entity& entity : structure.entities)
    std::ranges::for_each(entity.full_sequence, rename);
  if (structure.models.empty()) return;
  for (gemmi::Chain& chain : structure.models[0].chains) {
    for (gemmi::Residue& residue : chain.residues) {
      if (standard->contains(residue.name)) residue.het_flag = 'A';
      rename(residue.name);
      UseStandardAtomNames(residue);
    }
  }
}

absl::StatusOr<gemmi::Structure> Parse(const std::string& file, const ReadOptions& options) {
  std::string text;
  std::optional<bool> is_cif;
  TESSERA_RETURN_IF_ERROR(ForEachLine(file, [&](const Line& line) {
    if (!is_cif && !line.text.empty() && !line.text.starts_with('#')) {
      is_cif = absl::StartsWithIgnoreCase(line.text, "data_");
    }
    absl::StrAppend(&text, line.text, "\n");
    return text.size() <= kMaxBytes ? absl::OkStatus() : BadInput(file, " has more than 1 GiB.");
  }));
  gemmi::Structure structure = is_cif.value_or(false)
                                   ? gemmi::make_structure(gemmi::read_cif_from_memory(
                                         text.data(), text.size(), file.c_str()))
                                   : gemmi::read_pdb_string(text, file);
  if (options.version > 1) UseStandardNames(structure);
  // Otherwise a TER record at a chain break would turn all the residues after it into ligands.
  if (!is_cif.value_or(false)) {
    gemmi::add_entity_types(structure, /*overwrite=*/true);
    gemmi::assign_subchains(structure, /*force=*/true);
  }
  gemmi::setup_entities(structure);
  gemmi::assign_label_seq_id(structure, /*force=*/false);
  return structure;
}

absl::StatusOr<gemmi::ConstResidueSpan> FindChain(const gemmi::Structure& structure,
                                                  const std::string& file,
                                                  const std::string& name) {
  std::vector<std::string> names;
  std::vector<gemmi::ConstResidueSpan> found;
  if (structure.models.empty()) return BadInput(file, " has no atoms.");
  for (const gemmi::Chain& chain : structure.models[0].chains) {
    const gemmi::ConstResidueSpan polymer = chain.get_polymer();
    if (!gemmi::is_polypeptide(gemmi::check_polymer_type(polymer))) continue;
    names.push_back(chain.name);
    if (name.empty() || chain.name == name) found.push_back(polymer);
  }
  if (names.empty()) return BadInput(file, " has no protein chain.");
  if (found.size() == 1 || (!found.empty() && !name.empty())) return found[0];
  return BadInput(file, name.empty() ? " needs a \"chain\"" : " has no protein chain " + name,
                  ". By their authors' names, it has ", absl::StrJoin(names, ", "), ".");
}

// If the query is a substring of the full sequence that the file declares, the file's residue
// numbers give an exact match. Otherwise returns nullopt.
std::optional<Matches> MatchByNumber(const gemmi::Entity* entity,
                                     const gemmi::ConstResidueSpan& polymer,
                                     const std::string& query) {
  if (entity == nullptr) return std::nullopt;
  std::string declared;
  for (const std::string& names : entity->full_sequence) {
    declared += CodeOf(gemmi::Entity::first_mon(names));
  }
  const size_t start = declared.find(query);
  if (start == std::string::npos) return std::nullopt;
  Matches matches(query.size());
  for (const gemmi::Residue& residue : polymer.first_conformer()) {
    if (!residue.label_seq) continue;
    const int64_t column = *residue.label_seq - 1 - static_cast<int64_t>(start);
    if (column < 0 || column >= std::ssize(query)) continue;
    if (CodeOf(residue.name) != query[column]) return std::nullopt;
    matches[column] = &residue;
  }
  return matches;
}

Matches MatchByAligning(const gemmi::ConstResidueSpan& polymer, const std::string& query) {
  std::vector<std::string> names;
  for (const char residue : query) {
    names.emplace_back(gemmi::expand_one_letter(
        kResidueLetters[std::min<size_t>(residue, kUnknownResidue)], gemmi::ResidueKind::AA));
  }
  const gemmi::AlignmentResult result = gemmi::align_sequence_to_polymer(
      names, polymer, gemmi::PolymerType::PeptideL, gemmi::AlignmentScoring::blosum62());
  Matches matches;
  auto residue = polymer.first_conformer().begin();
  for (const gemmi::AlignmentResult::Item item : result.cigar) {
    for (uint32_t i = 0; i < item.len(); ++i) {
      if (item.op() != 'D') matches.push_back(item.op() == 'M' ? &*residue : nullptr);
      if (item.op() != 'I') ++residue;
    }
  }
  matches.resize(query.size());
  return matches;
}

// Alignment also pairs unrelated residues, such as those of an expression tag. This keeps only runs
// of identical residues, and single mutations between such runs. Returns how many matches it kept.
int64_t KeepConvincing(Matches& matches, const std::string& query) {
  constexpr size_t kShortestRun = 4;
  std::vector<size_t> aligned;
  for (size_t column = 0; column < query.size(); ++column) {
    if (matches[column] != nullptr) aligned.push_back(column);
  }
  // A run continues across unresolved residues only if the chain's numbering skips equally many.
  const auto follows = [&](size_t i) {
    const int64_t skipped =
        int64_t{*matches[aligned[i]]->seqid.num} - *matches[aligned[i - 1]]->seqid.num;
    return aligned[i] - aligned[i - 1] == 1 || std::cmp_equal(aligned[i] - aligned[i - 1], skipped);
  };
  std::vector<bool> in_run(aligned.size());
  for (size_t i = 0, run = 0; i < aligned.size(); ++i) {
    if (i > 0 && !follows(i)) run = 0;
    run = CodeOf(matches[aligned[i]]->name) == query[aligned[i]] ? run + 1 : 0;
    if (run >= kShortestRun) {
      std::fill_n(in_run.begin() + (i + 1 - kShortestRun), kShortestRun, true);
    }
  }
  int64_t kept = 0;
  for (size_t i = 0; i < aligned.size(); ++i) {
    if (in_run[i] || (i > 0 && i + 1 < aligned.size() && in_run[i - 1] && in_run[i + 1] &&
                      aligned[i + 1] - aligned[i - 1] == 2)) {
      ++kept;
    } else {
      matches[aligned[i]] = nullptr;
    }
  }
  return kept;
}

const gemmi::Atom* FindAtom(const gemmi::Residue* residue, const std::string& name) {
  const gemmi::Atom* const atom = residue ? residue->find_atom(name, '*') : nullptr;
  return atom && std::isfinite(atom->pos.length_sq()) ? atom : nullptr;
}

// A residue that is not of the `expected` kind gives only its backbone and C-beta.
void CopyAtoms(const gemmi::Residue& residue, char expected, at::TensorAccessor<double, 2> to) {
  const std::vector<std::string>& names = AtomNames(expected);
  std::vector<const gemmi::Atom*> atoms;
  for (size_t i = 0; i < names.size() && (i <= kBetaCarbon || CodeOf(residue.name) == expected);
       ++i) {
    atoms.push_back(FindAtom(&residue, names[i]));
  }
  // By convention, arginine's NH1 is the one nearer to its CD. Not every file keeps to that.
  if (const gemmi::Atom* const cd = FindAtom(&residue, "CD");
      cd && atoms.size() == names.size() && names.back() == "NH2") {
    const gemmi::Atom*& first = atoms[atoms.size() - 2];
    const gemmi::Atom*& second = atoms.back();
    if (first && second && first->pos.dist(cd->pos) > second->pos.dist(cd->pos)) {
      std::swap(first, second);
    }
  }
  for (int64_t i = 0; i < std::ssize(atoms); ++i) {
    for (int axis = 0; atoms[i] != nullptr && axis < 3; ++axis)
      to[i][axis] = atoms[i]->pos.at(axis);
  }
}

Chain ChainOf(const Matches& matches, std::string residues, const ReadOptions& options) {
  Chain chain{std::move(residues), Positions(matches.size())};
  if (options.all_atoms) chain.atoms = at::full({std::ssize(matches), kAtoms, 3}, NAN, at::kDouble);
  for (int64_t i = 0; i < std::ssize(matches); ++i) {
    const gemmi::Residue* const residue = matches[i];
    if (residue == nullptr) continue;
    if (const gemmi::Atom* const atom = FindAtom(residue, residue->name == "GLY" ? "CA" : "CB")) {
      chain.positions[i] = {atom->pos.x, atom->pos.y, atom->pos.z};
    }
    if (options.all_atoms)
      CopyAtoms(*residue, chain.residues[i], chain.atoms.accessor<double, 3>()[i]);
  }
  return chain;
}

// With `is_relative`, the chain may have any sequence, and the result has that sequence.
absl::StatusOr<Chain> Read(const ChainInFile& source, const std::string& query,
                           const ReadOptions& options, bool is_relative) try {
  const auto& [file, name] = source;
  TESSERA_ASSIGN_OR_RETURN(const gemmi::Structure structure, Parse(file, options));
  TESSERA_ASSIGN_OR_RETURN(const gemmi::ConstResidueSpan polymer, FindChain(structure, file, name));
  std::string residues = query;
  std::optional<Matches> matches = MatchByNumber(structure.get_entity_of(polymer), polymer, query);
  if (!matches) {
    matches = MatchByAligning(polymer, query);
    if (is_relative) {
      std::ranges::transform(*matches, residues.begin(), [](const gemmi::Residue* residue) {
        return residue ? CodeOf(residue->name) : static_cast<char>(kGap);
      });
    } else if (2 * KeepConvincing(*matches, query) <
               std::min<int64_t>(std::ssize(query), polymer.length())) {
      return BadInput(file, name.empty() ? "" : ", chain " + name + ",",
                      " has another sequence than the alignment's query.");
    }
  }
  Chain chain = ChainOf(*matches, std::move(residues), options);
  chain.resolution = structure.resolution;
  return chain;
} catch (const std::exception& error) {
  return BadInput("Cannot read the structure ", source.file, ": ", error.what());
}

}  // namespace

absl::StatusOr<Chain> ReadChain(const ChainInFile& source, const std::string& query,
                                const ReadOptions& options) {
  return Read(source, query, options, /*is_relative=*/false);
}

absl::StatusOr<Chain> ReadTemplate(const ChainInFile& source, const std::string& query,
                                   const std::string& aligned) {
  constexpr ReadOptions kOptions{.all_atoms = true};
  if (aligned.empty()) return Read(source, query, kOptions, /*is_relative=*/true);
  std::string sequence;
  std::string residues;
  std::vector<int64_t> places;  // Of each column in `sequence`, or -1.
  for (const char symbol : aligned) {
    const std::optional<uint8_t> residue = ResidueOf(absl::ascii_toupper(symbol));
    if (!residue) return BadInput("A template's \"aligned\" may have only letters and -.");
    if (!absl::ascii_islower(symbol)) {
      residues += static_cast<char>(*residue);
      places.push_back(residue == kGap ? -1 : std::ssize(sequence));
    }
    if (residue != kGap) sequence += static_cast<char>(*residue);
  }
  if (residues.size() != query.size() || sequence.empty()) {
    return BadInput("A template's \"aligned\" has ", sequence.size(), " residues and ",
                    residues.size(), " columns, but the query has ", query.size(), " columns.");
  }
  const absl::StatusOr<Chain> own = ReadChain(source, sequence, kOptions);
  if (!own.ok()) {
    return BadInput(absl::StrReplaceAll(own.status().message(),
                                        {{"the alignment's query", "its \"aligned\""}}));
  }
  Chain chain{residues, Positions(places.size()),
              at::full({std::ssize(places), kAtoms, 3}, NAN, at::kDouble), own->resolution};
  for (int64_t column = 0; column < std::ssize(places); ++column) {
    if (places[column] < 0) continue;
    chain.positions[column] = own->positions[places[column]];
    chain.atoms[column].copy_(own->atoms[places[column]]);
  }
  return chain;
}

}  // namespace tessera

#include "trainer/data/protein/proteins.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <iterator>
#include <span>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "models/evoformer/features.h"
#include "parallel/status.h"
#include "trainer/data/lines.h"

namespace tessera {
namespace {

struct TemplateEntry {
  ChainInFile source;
  std::string aligned;
};

struct Entry {
  absl::StatusOr<Protein> Read() const {
    if (skip) return Protein{.alignment = {{std::string(1, kUnknownResidue)}}, .is_skipped = true};
    Protein protein;
    TESSERA_ASSIGN_OR_RETURN(protein.alignment, ReadMerged(alignments, options));
    const std::string& query = protein.alignment[0].residues;
    if (!structure.file.empty() && !options.is_for_prediction) {
      TESSERA_ASSIGN_OR_RETURN(protein.structure, ReadChain(structure, query, options));
    }
    for (const auto& [source, aligned] : templates) {
      TESSERA_ASSIGN_OR_RETURN(protein.templates.emplace_back(),
                               ReadTemplate(source, query, aligned));
    }
    return protein;
  }

  absl::StatusOr<Protein> operator()() const {
    absl::StatusOr<Protein> protein = Read();
    return protein.ok() ? std::move(protein)
                        : BadInput(place, protein.status().message(),
                                   place.empty()
                                       ? ""
                                       : "\nTo go on without this sample, give it \"skip\": true.");
  }

  std::vector<std::string> alignments;
  ReadOptions options;
  ChainInFile structure;
  std::vector<TemplateEntry> templates;
  std::string name;
  bool skip = false;
  std::string place;  // The entry's location in its manifest, as a prefix for errors.
};

uint32_t HashOf(const Protein& protein) {
  absl::crc32c_t checksum{0};
  const auto add = [&](const auto& values) {
    checksum = absl::ExtendCrc32c(checksum, {reinterpret_cast<const char*>(values.data()),
                                             values.size() * sizeof(values[0])});
  };
  const auto add_atoms = [&](const Chain& chain) {
    if (!chain.atoms.defined()) return;
    add(chain.residues);
    add(std::span(chain.atoms.data_ptr<double>(), chain.atoms.numel()));
  };
  for (const AlignedRow& row : protein.alignment) {
    add(row.residues);
    add(row.CappedDeletions());
  }
  for (const auto& position : protein.structure.positions) {
    position ? add(*position) : add(std::string_view("?"));
  }
  add_atoms(protein.structure);
  std::ranges::for_each(protein.templates, add_atoms);
  return static_cast<uint32_t>(checksum);
}

// A file that cannot be opened is left out here, and reported when its protein is read.
FileSet FilesOf(const Entry& entry) {
  if (entry.skip) return {};
  FileSet set{.hash = [entry](const std::stop_token&) -> absl::StatusOr<uint32_t> {
    TESSERA_ASSIGN_OR_RETURN(const Protein protein, entry());
    return HashOf(protein);
  }};
  std::vector<std::string> names = entry.alignments;
  if (!entry.structure.file.empty()) names.push_back(entry.structure.file);
  for (const TemplateEntry& one : entry.templates) names.push_back(one.source.file);
  for (const std::string& name : names) {
    if (const absl::StatusOr<DataFile> file = DataFile::Open(name); file.ok()) {
      set.files.push_back(*file);
    }
  }
  // Include the chain's name, so that another chain of the same files has a different stamp.
  if (const std::string& chain = entry.structure.chain; !chain.empty()) {
    set.files.push_back(DataFile::InMemory("its chain " + chain, ""));
  }
  for (const auto& [source, aligned] : entry.templates) {
    set.files.push_back(
        DataFile::InMemory(absl::StrCat("its template ", source.chain, " ", aligned), ""));
  }
  return set;
}

bool IsText(const Json& value) {
  return value.is_string() && !value.get_ref<const std::string&>().empty();
}

Json AsList(const Json& value) { return value.is_array() ? value : Json::array({value}); }

absl::Status CheckInsideFolder(const Line& line, const Json& names) {
  for (const Json& name : AsList(names)) {
    const std::filesystem::path path = name.get<std::string>();
    if (path.is_absolute() || std::ranges::count(path, "..") > 0) {
      return line.Error(path.string(),
                        " leads outside the manifest's folder. Move the manifest up, or link the "
                        "files into its folder.");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckKey(const Line& line, const std::string& key, const Json& value) {
  const auto unless = [&](bool fits, const char* what) {
    return fits ? absl::OkStatus() : line.Error("\"", key, "\" must ", what, ".");
  };
  if (key == "name" || key == "templates") return absl::OkStatus();
  if (key == "alignments") {
    return unless(std::ranges::all_of(AsList(value), IsText), "list the names of files");
  }
  if (key == "structure" || key == "chain") {
    return unless(IsText(value), "be a string that is not empty");
  }
  if (key == "skip") return unless(value.is_boolean(), "be true or false");
  return line.Error("There is no key \"", key,
                    "\". Use alignments, structure, chain, templates, name and skip.");
}

std::string PathOf(const Line& line, const Json& name) {
  return std::filesystem::path(line.file).parent_path() / name.get<std::string>();
}

// A template is the name of a file, or an object.
absl::StatusOr<TemplateEntry> ParseTemplate(const Line& line, const Json& json) {
  const Json object = json.is_object() ? json : Json::object({{"structure", json}});
  TemplateEntry entry;
  for (const auto& [key, value] : object.items()) {
    if (value.is_null()) continue;
    if (key != "structure" && key != "chain" && key != "aligned") {
      return line.Error("A template has no key \"", key, "\". Use structure, chain and aligned.");
    }
    if (!IsText(value))
      return line.Error("A template's \"", key, "\" must be a string that is not empty.");
    if (key == "chain") entry.source.chain = value;
    if (key == "aligned") entry.aligned = value;
    if (key != "structure") continue;
    TESSERA_RETURN_IF_ERROR(CheckInsideFolder(line, value));
    entry.source.file = PathOf(line, value);
  }
  if (entry.source.file.empty()) return line.Error(R"(A template has no "structure".)");
  return entry;
}

absl::Status AddTemplates(const Line& line, const Json& templates, Entry& entry) {
  for (const Json& json : AsList(templates)) {
    TESSERA_ASSIGN_OR_RETURN(TemplateEntry parsed, ParseTemplate(line, json));
    if (entry.options.templates) entry.templates.push_back(std::move(parsed));
  }
  return absl::OkStatus();
}

absl::StatusOr<Entry> ParseEntry(const Line& line, const Json& json, const ReadOptions& options) {
  const auto path_of = std::bind_front(PathOf, line);
  Entry entry{.options = options, .place = std::string(line.Error().message())};
  for (const auto& [key, value] : json.items()) {
    if (value.is_null()) continue;
    TESSERA_RETURN_IF_ERROR(CheckKey(line, key, value));
    if (key == "alignments" || key == "structure")
      TESSERA_RETURN_IF_ERROR(CheckInsideFolder(line, value));
    if (key == "skip") entry.skip = value;
    if (key == "name") entry.name = value.is_string() ? value.get<std::string>() : value.dump();
    if (key == "chain") entry.structure.chain = value;
    if (key == "structure") entry.structure.file = path_of(value);
    if (key == "templates") TESSERA_RETURN_IF_ERROR(AddTemplates(line, value, entry));
    if (key == "alignments") {
      std::ranges::transform(AsList(value), std::back_inserter(entry.alignments), path_of);
    }
  }
  if (entry.alignments.empty()) return line.Error(R"(This sample has no "alignments".)");
  if (entry.structure.file.empty() && !entry.structure.chain.empty()) {
    return line.Error(R"(This sample has a "chain", but no "structure".)");
  }
  return entry;
}

}  // namespace

absl::StatusOr<Proteins> OpenProteins(const std::vector<std::string>& files,
                                      const ReadOptions& options) {
  Proteins proteins{.description =
                        files.size() == 1 ? files[0] : absl::StrCat(files.size(), " files")};
  absl::crc32c_t checksum{0};
  const auto add = [&](const Entry& entry) {
    proteins.readers.emplace_back(entry);
    proteins.files.push_back(FilesOf(entry));
    proteins.names.push_back(entry.name.empty() ? entry.alignments[0]
                                                : absl::StrReplaceAll(entry.name, {{"/", "_"}}));
    proteins.max_templates = std::max(proteins.max_templates, std::ssize(entry.templates));
  };
  const auto add_entry = [&](const Line& line) -> absl::Status {
    if (line.text.empty()) return absl::OkStatus();
    TESSERA_ASSIGN_OR_RETURN(const Json json,
                             ParseJsonObject(line.text, absl::StrCat(line.file, ":", line.number)));
    TESSERA_ASSIGN_OR_RETURN(const Entry entry, ParseEntry(line, json, options));
    checksum = absl::ExtendCrc32c(checksum, json["alignments"].dump());
    proteins.has_structures |= !entry.structure.file.empty();
    add(entry);
    return absl::OkStatus();
  };
  for (const std::string& file : files) {
    const size_t first = proteins.readers.size();
    TESSERA_ASSIGN_OR_RETURN(const char opening, FirstCharacterOf(file));
    if (opening == '{') {
      TESSERA_RETURN_IF_ERROR(ForEachLine(file, add_entry));
    } else {
      add({{file}, options});
      if (first > 0 && options.version > 1) {
        proteins.may_have_relatives = true;
        continue;
      }
    }
    if (options.is_for_prediction) continue;  // One bad protein does not stop the others.
    TESSERA_ASSIGN_OR_RETURN(const Protein protein, proteins.readers.at(first)());
    proteins.may_have_relatives |= opening == '{' || protein.alignment.size() > 1;
    for (const AlignedRow& row : protein.alignment) {
      checksum = absl::ExtendCrc32c(checksum, row.residues);
    }
  }
  proteins.checksum = static_cast<uint32_t>(checksum);
  return proteins;
}

std::vector<std::string> ListedAlignments(const std::vector<std::string>& files) {
  std::vector<std::string> names;
  const auto add = [&](const Line& line) {
    const absl::StatusOr<Json> json = ParseJsonObject(line.text, "");
    const absl::StatusOr<Entry> entry = json.ok() ? ParseEntry(line, *json, {}) : json.status();
    if (entry.ok() && !entry->skip) std::ranges::copy(entry->alignments, std::back_inserter(names));
    return absl::OkStatus();
  };
  for (const std::string& file : files) {
    if (FirstCharacterOf(file).value_or(' ') == '{') ForEachLine(file, add).IgnoreError();
  }
  return names;
}

}  // namespace tessera

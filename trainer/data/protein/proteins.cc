#include "trainer/data/protein/proteins.h"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <utility>

#include "absl/crc/crc32c.h"
#include "base/json.h"
#include "models/evoformer/features.h"
#include "parallel/status.h"
#include "trainer/data/lines.h"

namespace tessera {
namespace {

struct Entry {
  absl::StatusOr<Protein> Read() const {
    if (skip) return Protein{{{std::string(1, kUnknownResidue), {0}}}};  // It has no targets.
    Protein protein;
    TESSERA_ASSIGN_OR_RETURN(protein.alignment, ReadMerged(alignments));
    if (!structure.empty()) {
      TESSERA_ASSIGN_OR_RETURN(protein.positions,
                               ReadPositions(structure, chain, protein.alignment[0].residues));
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
  std::string structure;
  std::string chain;
  bool skip = false;
  std::string place;  // The entry's location in its manifest, as a prefix for errors.
};

uint32_t HashOf(const Protein& protein) {
  absl::crc32c_t checksum{0};
  const auto add = [&](const auto& values) {
    checksum = absl::ExtendCrc32c(checksum, {reinterpret_cast<const char*>(values.data()),
                                             values.size() * sizeof(values[0])});
  };
  for (const auto& [residues, deletions] : protein.alignment) {
    add(residues);
    add(deletions);
  }
  for (const auto& position : protein.positions) {
    position ? add(*position) : add(std::string_view("?"));
  }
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
  if (!entry.structure.empty()) names.push_back(entry.structure);
  for (const std::string& name : names) {
    if (const absl::StatusOr<DataFile> file = DataFile::Open(name); file.ok()) {
      set.files.push_back(*file);
    }
  }
  // Include the chain's name, so that another chain of the same files has a different stamp.
  if (!entry.chain.empty()) set.files.push_back(DataFile::InMemory("its chain " + entry.chain, ""));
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
  if (key == "name") return absl::OkStatus();
  if (key == "alignments") {
    return unless(std::ranges::all_of(AsList(value), IsText), "list the names of files");
  }
  if (key == "structure" || key == "chain") {
    return unless(IsText(value), "be a string that is not empty");
  }
  if (key == "skip") return unless(value.is_boolean(), "be true or false");
  return line.Error("There is no key \"", key,
                    "\". Use alignments, structure, chain, name and skip.");
}

absl::StatusOr<Entry> ParseEntry(const Line& line, const Json& json) {
  const auto path_of = [&](const Json& name) {
    return (std::filesystem::path(line.file).parent_path() / name.get<std::string>()).string();
  };
  Entry entry{.place = std::string(line.Error().message())};
  for (const auto& [key, value] : json.items()) {
    if (value.is_null()) continue;
    TESSERA_RETURN_IF_ERROR(CheckKey(line, key, value));
    if (key == "alignments" || key == "structure")
      TESSERA_RETURN_IF_ERROR(CheckInsideFolder(line, value));
    if (key == "skip") entry.skip = value;
    if (key == "chain") entry.chain = value;
    if (key == "structure") entry.structure = path_of(value);
    if (key == "alignments") {
      std::ranges::transform(AsList(value), std::back_inserter(entry.alignments), path_of);
    }
  }
  if (entry.alignments.empty()) return line.Error(R"(This sample has no "alignments".)");
  if (entry.structure.empty() && !entry.chain.empty()) {
    return line.Error(R"(This sample has a "chain", but no "structure".)");
  }
  return entry;
}

}  // namespace

absl::StatusOr<Proteins> OpenProteins(const std::vector<std::string>& files) {
  Proteins proteins{.description =
                        files.size() == 1 ? files[0] : absl::StrCat(files.size(), " files")};
  absl::crc32c_t checksum{0};
  const auto add = [&](const Entry& entry) {
    proteins.readers.emplace_back(entry);
    proteins.files.push_back(FilesOf(entry));
  };
  const auto add_entry = [&](const Line& line) -> absl::Status {
    if (line.text.empty()) return absl::OkStatus();
    TESSERA_ASSIGN_OR_RETURN(const Json json,
                             ParseJsonObject(line.text, absl::StrCat(line.file, ":", line.number)));
    TESSERA_ASSIGN_OR_RETURN(const Entry entry, ParseEntry(line, json));
    checksum = absl::ExtendCrc32c(checksum, json["alignments"].dump());
    proteins.has_structures |= !entry.structure.empty();
    add(entry);
    return absl::OkStatus();
  };
  for (const std::string& file : files) {
    const size_t first = proteins.readers.size();
    TESSERA_ASSIGN_OR_RETURN(const char opening, FirstCharacterOf(file));
    if (opening == '{') {
      TESSERA_RETURN_IF_ERROR(ForEachLine(file, add_entry));
    } else {
      add({{file}});
    }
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
    const absl::StatusOr<Entry> entry = json.ok() ? ParseEntry(line, *json) : json.status();
    if (entry.ok() && !entry->skip) std::ranges::copy(entry->alignments, std::back_inserter(names));
    return absl::OkStatus();
  };
  for (const std::string& file : files) {
    if (FirstCharacterOf(file).value_or(' ') == '{') ForEachLine(file, add).IgnoreError();
  }
  return names;
}

}  // namespace tessera

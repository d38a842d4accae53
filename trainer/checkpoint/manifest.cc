#include "trainer/checkpoint/manifest.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/name_patterns.h"
#include "parallel/status.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

constexpr const char* kFormat = "tessera-checkpoint";
constexpr int kVersion = 1;

// Returns the last field of the manifest's JSON object: the checksum of `body`, the text before it.
// Every format version ends this way, so a newer version can be told from a damaged file.
std::string Trailer(std::string_view body) {
  return absl::StrFormat(",\"crc32c\":\"%08x\"}\n",
                         static_cast<uint32_t>(absl::ComputeCrc32c(body)));
}

void Require(bool condition, const std::string& what) {
  if (!condition) throw std::invalid_argument(what);
}

// The JSON library would silently cast any number to an integer.
bool HasOnlyIntegers(const Json& json) {
  if (json.is_structured()) return std::ranges::all_of(json, HasOnlyIntegers);
  if (json.is_number_unsigned()) return std::in_range<int64_t>(json.get<uint64_t>());
  return !json.is_number_float();
}

StoredTensor TensorFromJson(const std::string& name, const Json& json, const Manifest& manifest) {
  const std::optional<at::ScalarType> dtype = SafetensorsDtype(json.at("dtype"));
  const std::optional<std::vector<int64_t>> shape = ParseShape(json.at("shape"));
  Require(dtype && shape, name + " has an impossible dtype or shape");
  StoredTensor tensor{dtype.value(), shape.value(), {}, json.value("renamed_from", "")};
  std::vector<Region> regions;
  for (const Json& piece : json.at("pieces")) {
    regions.push_back(RegionFromJson(piece, tensor.shape));
    tensor.pieces.push_back({piece.at("file"), piece.at("offset"), regions.back()});
  }
  Require(Tile(regions, tensor.shape), "the pieces of " + name + " do not make it up");
  for (const auto& [file, offset, region] : tensor.pieces) {
    const int64_t bytes = SafetensorsEntry{name, tensor.dtype, {region.size()}}.bytes();
    Require(manifest.files.contains(file) && offset >= 0 &&
                offset <= manifest.files.at(file).bytes - bytes,
            "a piece of " + name + " lies outside the files");
  }
  return tensor;
}

Manifest FromJson(const Json& json, const std::filesystem::path& folder) {
  Require(HasOnlyIntegers(json), "one of its numbers is no integer of 64 bits");
  Manifest manifest{.name = json.at("name"),
                    .step = json.at("step"),
                    .counters = json.at("counters"),
                    .stored = {folder},
                    .is_timed = json.value("timed", false)};
  for (const auto& [name, file] : json.at("files").items()) {
    const int64_t bytes = file.at("bytes");
    Require(IsPlainFileName(name) && bytes >= 0, name + " cannot be one of its files");
    manifest.files[name] = {bytes, absl::crc32c_t(file.at("crc32c").get<uint32_t>())};
  }
  for (const auto& [name, tensor] : json.at("tensors").items()) {
    manifest.stored.tensors[name] = TensorFromJson(name, tensor, manifest);
  }
  return manifest;
}

}  // namespace

Json RegionToJson(const Region& region) {
  Json box = Json::array();
  for (const Range range : region.box.ranges) box.push_back({range.begin, range.end});
  return {{"box", box}, {"elements", {region.elements.begin, region.elements.end}}};
}

Region RegionFromJson(const Json& json, const std::vector<int64_t>& shape) {
  Region region{{shape, {}}, {json.at("elements").at(0), json.at("elements").at(1)}};
  for (const Json& range : json.at("box")) region.box.ranges.push_back({range.at(0), range.at(1)});
  return region;
}

bool IsCheckpointFile(const std::string& name) {
  return name == kManifestFile || name == kWholeTensorsFile || name.starts_with(kNotesPrefix) ||
         Matches("rank-*.safetensors", name);
}

std::string RankFile(size_t rank) { return absl::StrFormat("rank-%05d.safetensors", rank); }

bool Manifest::IsIn(const std::filesystem::path& folder) {
  return absl::StrContains(ReadText(folder).value_or(""), kFormat);
}

absl::StatusOr<std::string> Manifest::ReadText(const std::filesystem::path& folder) {
  return ReadFileWhole(folder / kManifestFile, kMaxBytes);
}

absl::StatusOr<Manifest> Manifest::Parse(std::string_view text,
                                         const std::filesystem::path& folder) {
  const std::string path = folder / kManifestFile;
  const size_t trailer = Trailer("").size();
  if (text.size() < trailer || !text.ends_with(Trailer(text.substr(0, text.size() - trailer)))) {
    return BadInput(path, " does not match its checksum.");
  }
  TESSERA_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(text, path));
  try {
    Require(json.at("format") == kFormat, "it is of another format");
    if (json.at("version") != kVersion) {
      return absl::UnimplementedError(
          absl::StrCat(path, " has format version ", json.at("version").dump(),
                       ", and this Tessera reads up to ", kVersion, ". Use a newer one."));
    }
    return FromJson(json, folder);
  } catch (const std::exception& error) {
    return BadInput(path, " makes no sense: ", error.what(), ".");
  }
}

std::string Manifest::ToText() const {
  Json json = {{"format", kFormat},
               {"version", kVersion},
               {"name", name},
               {"step", step},
               {"counters", counters},
               {"files", Json::object()},
               {"tensors", Json::object()}};
  if (is_timed) json["timed"] = true;
  for (const auto& [file, summary] : files) {
    json["files"][file] = {{"bytes", summary.bytes},
                           {"crc32c", static_cast<uint32_t>(summary.crc32c)}};
  }
  for (const auto& [key, tensor] : stored.tensors) {
    Json pieces = Json::array();
    for (const auto& [file, offset, region] : tensor.pieces) {
      pieces.push_back(RegionToJson(region));
      pieces.back().update({{"file", file}, {"offset", offset}});
    }
    json["tensors"][key] = {{"dtype", SafetensorsName(tensor.dtype).value()},
                            {"shape", tensor.shape},
                            {"pieces", std::move(pieces)}};
    if (!tensor.renamed_from.empty()) json["tensors"][key]["renamed_from"] = tensor.renamed_from;
  }
  std::string body = json.dump();
  body.pop_back();
  return body + Trailer(body);
}

}  // namespace tessera

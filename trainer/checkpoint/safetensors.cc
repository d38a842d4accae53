#include "trainer/checkpoint/safetensors.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/files.h"
#include "base/large_file.h"
#include "parallel/status.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr const char* kMetadata = "__metadata__";

constexpr auto kDtypes =
    std::to_array<std::pair<std::string_view, at::ScalarType>>({{"F64", at::kDouble},
                                                                {"F32", at::kFloat},
                                                                {"F16", at::kHalf},
                                                                {"BF16", at::kBFloat16},
                                                                {"F8_E4M3", at::kFloat8_e4m3fn},
                                                                {"I64", at::kLong},
                                                                {"I32", at::kInt},
                                                                {"I16", at::kShort},
                                                                {"I8", at::kChar},
                                                                {"U8", at::kByte},
                                                                {"BOOL", at::kBool},
                                                                {"C64", at::kComplexFloat}});

absl::StatusOr<std::string> ReadHeader(const InputFile& file, const std::string& name) {
  uint64_t length = 0;
  TESSERA_RETURN_IF_ERROR(file.Read(0, kLengthBytes, &length));
  if (std::string_view(reinterpret_cast<const char*>(&length), kLengthBytes) == "version ") {
    return BadInput(name, " is only a Git LFS pointer. Fetch the file itself with: git lfs pull");
  }
  if (length > kMaxHeaderBytes) {
    return BadInput(name, " is no safetensors file: its header would have ", length,
                    " bytes, and the limit is ", kMaxHeaderBytes, ".",
                    name.ends_with(".pt") || name.ends_with(".ckpt")
                        ? " For OpenFold's files there is //tools:convert_openfold."
                        : "");
  }
  if (std::cmp_greater(length + kLengthBytes, file.size())) {
    return BadInput(name, " is cut short at ", file.size(), " bytes, within its header.");
  }
  std::string header(length, '\0');
  TESSERA_RETURN_IF_ERROR(file.Read(kLengthBytes, std::ssize(header), header.data()));
  return header;
}

// Returns the tensor, and its byte range relative to the end of the header.
absl::StatusOr<std::pair<StoredTensor, Range>> ParseEntry(const Json& entry,
                                                          const std::string& where) {
  if (!entry.contains("dtype") || !entry.contains("shape") || !entry.contains("data_offsets")) {
    return BadInput(where, " lacks its dtype, shape or data_offsets.");
  }
  const std::optional<at::ScalarType> dtype = SafetensorsDtype(entry["dtype"]);
  if (!dtype) {
    return BadInput(where, " has the dtype ", entry["dtype"].dump().substr(0, 40),
                    ", which is not supported.");
  }
  const std::optional<std::vector<int64_t>> shape = ParseShape(entry["shape"]);
  if (!shape) return BadInput(where, " has an impossible shape.");
  const Json& offsets = entry["data_offsets"];
  const auto is_offset = [](const Json& x) { return x.is_number_unsigned() && x < (1ULL << 62); };
  if (!offsets.is_array() || offsets.size() != 2 || !std::ranges::all_of(offsets, is_offset)) {
    return BadInput(where, " has impossible data_offsets.");
  }
  const Range bytes{offsets[0], offsets[1]};
  if (const int64_t needed = SafetensorsEntry{"", *dtype, *shape}.bytes(); bytes.size() != needed) {
    return BadInput(where, " has ", bytes.size(), " bytes, but its shape takes ", needed, ".");
  }
  return std::pair(StoredTensor{*dtype, *shape}, bytes);
}

absl::Status AddFile(const std::string& name, StoredTensors& stored) {
  const std::string path = stored.folder / name;
  TESSERA_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  TESSERA_ASSIGN_OR_RETURN(const std::string text, ReadHeader(file, path));
  TESSERA_ASSIGN_OR_RETURN(const Json header, ParseJsonObject(text, "The header of " + path));
  const int64_t start = kLengthBytes + std::ssize(text);
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (const auto& [key, entry] : header.items()) {
    if (key == kMetadata) continue;
    TESSERA_ASSIGN_OR_RETURN(auto parsed, ParseEntry(entry, absl::StrCat(path, ": ", key)));
    auto& [tensor, bytes] = parsed;
    tensor.pieces = {{name, start + bytes.begin, Region::Whole(tensor.shape)}};
    taken.emplace_back(start + bytes.begin, start + bytes.end);
    if (!stored.tensors.emplace(key, std::move(tensor)).second) {
      return BadInput(path, " has ", key, ", but so has ", stored.tensors[key].pieces[0].file, ".");
    }
  }
  std::ranges::sort(taken);
  int64_t end = start;
  for (const auto& [begin, next] : taken) {
    if (std::exchange(end, next) != begin) {
      return BadInput(path, " has tensors that overlap or leave a gap, at byte ", begin, ".");
    }
  }
  if (end == file.size()) return absl::OkStatus();
  return BadInput(path, end > file.size() ? " is cut short" : " is too long", ": it has ",
                  file.size(), " bytes, and its header says ", end, ".");
}

absl::Status AddIndexedFiles(StoredTensors& stored) {
  const std::string path = stored.folder / kWeightsIndex;
  TESSERA_ASSIGN_OR_RETURN(Json index, ReadJsonObject(path));
  const Json& places = index["weight_map"];
  if (!places.is_object()) return BadInput(path, " has no weight_map.");
  std::set<std::string> added;
  for (const auto& [key, place] : places.items()) {
    const std::string file = place.is_string() ? place.get<std::string>() : "";
    if (!IsPlainFileName(file)) {
      return BadInput(path, " must give ", key, " a file in its own folder.");
    }
    if (added.insert(file).second) TESSERA_RETURN_IF_ERROR(AddFile(file, stored));
    const auto tensor = stored.tensors.find(key);
    if (tensor == stored.tensors.end() || tensor->second.pieces[0].file != file) {
      return BadInput(path, " puts ", key, " in ", file, ", but it is not there.");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<std::string_view> SafetensorsName(at::ScalarType dtype) {
  for (const auto& [name, known] : kDtypes) {
    if (known == dtype) return name;
  }
  return std::nullopt;
}

std::optional<at::ScalarType> SafetensorsDtype(const Json& name) {
  for (const auto& [known, dtype] : kDtypes) {
    if (name.is_string() && name.get<std::string>() == known) return dtype;
  }
  return std::nullopt;
}

std::optional<std::vector<int64_t>> ParseShape(const Json& json) {
  if (!json.is_array() || json.size() > 16) return std::nullopt;
  double product = 1;
  for (const Json& size : json) {
    if (!size.is_number_unsigned()) return std::nullopt;
    product *= std::max(size.get<double>(), 1.0);
  }
  return product < 0x1p56 ? std::optional(json.get<std::vector<int64_t>>()) : std::nullopt;
}

bool IsPlainFileName(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && !absl::StrContains(name, '/') &&
         !absl::StrContains(name, '\0');
}

bool HasPublishedWeights(const fs::path& folder) {
  return Exists(folder / kWeightsFile) || Exists(folder / kWeightsIndex);
}

absl::StatusOr<StoredTensors> OpenSafetensors(const fs::path& file_or_folder) {
  std::error_code error;
  const bool is_folder = fs::is_directory(file_or_folder, error);
  StoredTensors stored{is_folder ? file_or_folder : file_or_folder.parent_path()};
  const auto has = [&](const char* name) { return Exists(stored.folder / name); };
  if (!is_folder) {
    TESSERA_RETURN_IF_ERROR(AddFile(file_or_folder.filename(), stored));
  } else if (has(kWeightsFile)) {
    TESSERA_RETURN_IF_ERROR(AddFile(kWeightsFile, stored));
  } else if (has(kWeightsIndex)) {
    TESSERA_RETURN_IF_ERROR(AddIndexedFiles(stored));
  } else {
    const bool pickled = has("pytorch_model.bin") || has("pytorch_model.bin.index.json");
    return BadInput(
        stored.folder.string(), " has neither ", kWeightsFile, " nor ", kWeightsIndex, ".",
        pickled
            ? " Its pickled weights cannot be read. Load them in transformers, and save them again."
            : "");
  }
  return stored;
}

int64_t SafetensorsEntry::bytes() const {
  return c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(dtype));
}

std::string SafetensorsHeader(const std::vector<SafetensorsEntry>& entries) {
  Json header = {{kMetadata, {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const SafetensorsEntry& entry : entries) {
    header[entry.name] = {{"dtype", SafetensorsName(entry.dtype).value()},
                          {"shape", entry.shape},
                          {"data_offsets", {offset, offset + entry.bytes()}}};
    offset += entry.bytes();
  }
  std::string text = header.dump();
  const int64_t length = RoundUp(std::ssize(text), kLengthBytes);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace tessera

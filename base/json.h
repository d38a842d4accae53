// Parses JSON from untrusted files, and prints JSON.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tessera {

using Json = nlohmann::json;

// Returns `json` as one line of text. Bytes that are not valid UTF-8 are replaced.
template <typename AnyJson>
std::string DumpJson(const AnyJson& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// Parses `text`, which must be a JSON object nested at most 64 deep. Errors begin with `name`.
absl::StatusOr<Json> ParseJsonObject(std::string_view text, std::string_view name);

// Like ParseJsonObject, for a file of at most 100 MB.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& file);

}  // namespace tessera

// JSON from files that anyone may have written.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tessera {

using Json = nlohmann::json;

// On one line. Bytes that are not UTF-8 are replaced.
template <typename AnyJson>
std::string DumpJson(const AnyJson& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// It must be an object, nested at most 64 deep. Errors begin with `name`.
absl::StatusOr<Json> ParseJsonObject(std::string_view text, std::string_view name);

// The same of a file of at most 100 MB.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& file);

}  // namespace tessera

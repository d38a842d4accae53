// JSON from files that anyone may have written.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace tessera {

using Json = nlohmann::json;

// It must be an object, nested at most 64 deep. Errors begin with `name`.
absl::StatusOr<Json> ParseJsonObject(std::string_view text, std::string_view name);

// The same of a file of at most 100 MB.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& file);

}  // namespace tessera

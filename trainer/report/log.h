// This rank's glog file. glog's macros clash with libtorch's, so only log.cc sees them.
#pragma once

#include <filesystem>
#include <source_location>
#include <string_view>

namespace tessera {

// From now on, Log adds to this file. Until then it does nothing.
void StartLog(const std::filesystem::path& file, int rank);

void Log(std::string_view text, std::source_location where = std::source_location::current());
void LogError(std::string_view text, std::source_location where = std::source_location::current());

}  // namespace tessera

// This rank's glog file. glog's macros clash with libtorch's, so only log.cc sees them.
#pragma once

#include <filesystem>
#include <source_location>
#include <string_view>

namespace tessera {

// Adds to this file what has been logged so far, and all that will be.
void StartLog(const std::filesystem::path& file, int rank);

// Each line of the text is made Printable.
void Log(std::string_view text, std::source_location where = std::source_location::current());
void LogError(std::string_view text, std::source_location where = std::source_location::current());

}  // namespace tessera

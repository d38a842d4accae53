// This rank's glog file. glog's macros clash with libtorch's, so only log.cc sees them.
#pragma once

#include <filesystem>
#include <source_location>
#include <string_view>

namespace tessera {

// Appends to `file` everything logged so far, and everything logged from now on.
void StartLog(const std::filesystem::path& file, int rank);

// Each line of the text goes through Printable, which escapes control characters.
void Log(std::string_view text, std::source_location where = std::source_location::current());
void LogError(std::string_view text, std::source_location where = std::source_location::current());

}  // namespace tessera

// Whole files, with errors that name the file and the cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <ostream>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tessera {

// A pipe will do. It is an error if there are more than `most_bytes`.
absl::StatusOr<std::string> ReadFileWhole(const std::filesystem::path& file, int64_t most_bytes);

// The file appears, or replaces an older one, only when all that `write` gives is on the disk.
absl::Status WriteFileWhole(const std::filesystem::path& file,
                            const std::function<void(std::ostream&)>& write);

// Expands a leading ~, which a shell leaves alone in --out=~/run and in a config.
std::string WithHome(const std::string& path);

// Waits until a file, or the list of names in a folder, is on the disk.
absl::Status SyncToDisk(const std::filesystem::path& path);

// Such as "Cannot read x.txt: No such file or directory.", from `errno`.
std::string DescribeFileError(std::string_view verb, const std::filesystem::path& file);

}  // namespace tessera

// Whole files, with errors that name the file and the cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tessera {

// A pipe will do. It is an error if there are more than `max_bytes`.
absl::StatusOr<std::string> ReadFileWhole(const std::filesystem::path& file, int64_t max_bytes);

// The file appears, or replaces an older one, only when all that `write` gives is on the disk.
absl::Status WriteFileWhole(const std::filesystem::path& file,
                            const std::function<void(std::ostream&)>& write);

// The same for a kind of file that has the `signature` near its start. Any other file of that name
// is the user's, and is not replaced.
absl::Status WriteOwnFile(const std::filesystem::path& file, std::string_view signature,
                          const std::function<void(std::ostream&)>& write);
bool HasSignature(const std::filesystem::path& file, std::string_view signature);

// Up to 4 KiB. Nothing if it is no regular file that can be read.
std::optional<std::string> ReadStart(const std::filesystem::path& file);

// Creates the file if it is not there, or not any more. After an error it has none of the bytes.
absl::Status AppendToFile(const std::filesystem::path& file, std::string_view bytes);

// What is not there, or is no folder, has none.
using FolderEntries = std::vector<std::filesystem::directory_entry>;
absl::StatusOr<FolderEntries> ListFolder(const std::filesystem::path& folder);

// Whether a write of up to PIPE_BUF bytes to a pipe or a terminal would return at once.
bool CanWrite(int fd);

// A link counts even if it leads nowhere.
bool Exists(const std::filesystem::path& path);

// Expands a leading ~, which a shell leaves alone in --out=~/run and in a config.
std::string WithHome(const std::string& path);

// Waits until a file, or the list of names in a folder, is on the disk.
absl::Status SyncToDisk(const std::filesystem::path& path);

// Such as "Cannot read x.txt: No such file or directory.", from `errno`.
std::string DescribeFileError(std::string_view verb, const std::filesystem::path& file);

// The same as a kUnavailable, if there is an `error`.
absl::Status FileError(std::string_view verb, const std::filesystem::path& file,
                       const std::error_code& error);

}  // namespace tessera

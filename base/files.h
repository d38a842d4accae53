// Reads and writes whole files, with errors that name the file and the cause.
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

// Returns the contents of `file`, which may be a pipe. It is an error if there are more than
// `max_bytes`.
absl::StatusOr<std::string> ReadFileWhole(const std::filesystem::path& file, int64_t max_bytes);

// Writes a file atomically: it appears, or replaces an older one, only when everything that `write`
// wrote is on the disk.
absl::Status WriteFileWhole(const std::filesystem::path& file,
                            const std::function<void(std::ostream&)>& write);

// Like WriteFileWhole, for a kind of file that has `signature` in its first 4 KiB. An existing file
// without the signature is the user's: it is not replaced, and the error is kAlreadyExists.
absl::Status WriteOwnFile(const std::filesystem::path& file, std::string_view signature,
                          const std::function<void(std::ostream&)>& write);
bool HasSignature(const std::filesystem::path& file, std::string_view signature);

// Returns up to the first 4 KiB of `file`, or nullopt if it is not a readable regular file.
std::optional<std::string> ReadStart(const std::filesystem::path& file);

// Appends `bytes`, creating the file if it does not exist or has been deleted. After an error, the
// file contains none of `bytes`.
absl::Status AppendToFile(const std::filesystem::path& file, std::string_view bytes);

// The entries of a folder. A path that does not exist, or is not a folder, has no entries.
using FolderEntries = std::vector<std::filesystem::directory_entry>;
absl::StatusOr<FolderEntries> ListFolder(const std::filesystem::path& folder);

// Whether a write of up to PIPE_BUF bytes to a pipe or a terminal would return at once.
bool CanWrite(int fd);

// Whether `path` exists. A dangling symbolic link counts as existing.
bool Exists(const std::filesystem::path& path);

// Expands a leading ~, which a shell leaves alone in --out=~/run and in a config.
std::string WithHome(const std::string& path);

// $TESSERA_CACHE, or by default ~/.cache/tessera, as an absolute path.
std::filesystem::path CacheFolder();

// Waits until a file, or the list of names in a folder, is on the disk.
absl::Status SyncToDisk(const std::filesystem::path& path);

// Returns a message from `errno`, such as "Cannot read x.txt: No such file or directory."
std::string DescribeFileError(std::string_view verb, const std::filesystem::path& file);

// Returns a kUnavailable with a message of that form if `error` is set, and otherwise OK.
absl::Status FileError(std::string_view verb, const std::filesystem::path& file,
                       const std::error_code& error);

}  // namespace tessera

#include "base/files.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "parallel/status.h"

namespace tessera {
namespace {

std::string Describe(std::string_view verb, const std::filesystem::path& file,
                     const std::error_code& error) {
  return absl::StrCat("Cannot ", verb, " ", Printable(file.string()), ": ", error.message(), ".");
}

}  // namespace

std::string WithHome(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return home != nullptr && (path == "~" || path.starts_with("~/")) ? home + path.substr(1) : path;
}

std::filesystem::path CacheFolder() {
  for (const auto& [variable, inside] : {std::pair{"TESSERA_CACHE", ""},
                                         {"XDG_CACHE_HOME", "/tessera"},
                                         {"HOME", "/.cache/tessera"}}) {
    const char* const value = std::getenv(variable);
    if (value != nullptr && *value != '\0')
      return std::filesystem::absolute(std::string(value) + inside);
  }
  return std::filesystem::absolute(".cache/tessera");
}

absl::Status SyncToDisk(const std::filesystem::path& path) {
  const int fd = open(path.empty() ? "." : path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return absl::UnavailableError(DescribeFileError("write", path));
  const absl::Cleanup close_file = [fd] { close(fd); };
  // EINVAL means that the file system does not support syncing a folder.
  if (fsync(fd) == 0 || errno == EINVAL) return absl::OkStatus();
  return absl::UnavailableError(DescribeFileError("write", path));
}

std::string DescribeFileError(std::string_view verb, const std::filesystem::path& file) {
  return Describe(verb, file, {errno, std::generic_category()});
}

absl::Status FileError(std::string_view verb, const std::filesystem::path& file,
                       const std::error_code& error) {
  return error ? absl::UnavailableError(Describe(verb, file, error)) : absl::OkStatus();
}

absl::StatusOr<std::string> ReadFileWhole(const std::filesystem::path& file, int64_t max_bytes) {
  const int fd = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return BadInput(DescribeFileError("read", file));
  const absl::Cleanup close_file = [fd] { close(fd); };
  std::string content;
  std::array<char, 1 << 14> block{};
  while (std::ssize(content) <= max_bytes) {
    const ssize_t count = read(fd, block.data(), block.size());
    if (count == 0) return content;
    if (count > 0) {
      content.append(block.data(), count);
    } else if (errno != EINTR) {
      return BadInput(DescribeFileError("read", file));
    }
  }
  return BadInput(file.string(), " is longer than the limit of ", max_bytes, " bytes.");
}

absl::Status WriteFileWhole(const std::filesystem::path& file,
                            const std::function<void(std::ostream&)>& write) {
  const std::filesystem::path partial = absl::StrCat(file.string(), ".partial-", getpid());
  const absl::Cleanup remove_partial = [&] { unlink(partial.c_str()); };
  std::ofstream stream(partial, std::ios::binary);
  if (stream) {
    write(stream);
    stream.close();
  }
  if (stream && SyncToDisk(partial).ok() && rename(partial.c_str(), file.c_str()) == 0) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(DescribeFileError("write", file));
}

absl::Status WriteOwnFile(const std::filesystem::path& file, std::string_view signature,
                          const std::function<void(std::ostream&)>& write) {
  if (!Exists(file) || HasSignature(file, signature)) return WriteFileWhole(file, write);
  return absl::AlreadyExistsError(absl::StrCat(
      Printable(file.string()), " was not written by this program, and is not replaced."));
}

bool HasSignature(const std::filesystem::path& file, std::string_view signature) {
  return absl::StrContains(ReadStart(file).value_or(""), signature);
}

std::optional<std::string> ReadStart(const std::filesystem::path& file) {
  if (std::error_code error; !std::filesystem::is_regular_file(file, error)) return std::nullopt;
  std::ifstream stream(file, std::ios::binary);
  if (!stream) return std::nullopt;
  std::string start(4096, '\0');
  start.resize(stream.read(start.data(), std::ssize(start)).gcount());
  return start;
}

absl::Status AppendToFile(const std::filesystem::path& file, std::string_view bytes) {
  const int fd = open(file.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (fd < 0) return absl::UnavailableError(DescribeFileError("write", file));
  const absl::Cleanup close_file = [fd] { close(fd); };
  const off_t before = lseek(fd, 0, SEEK_END);
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count > 0) bytes.remove_prefix(count);
    if (count >= 0 || errno == EINTR) continue;
    const std::string error = DescribeFileError("write", file);
    std::ignore = ftruncate(fd, before);
    return absl::UnavailableError(error);
  }
  return absl::OkStatus();
}

absl::StatusOr<FolderEntries> ListFolder(const std::filesystem::path& folder) {
  FolderEntries entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(*entry);
  }
  if (error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    TESSERA_RETURN_IF_ERROR(FileError("read", folder, error));
  }
  return entries;
}

bool CanWrite(int fd) {
  pollfd wanted{.fd = fd, .events = POLLOUT};
  return poll(&wanted, 1, /*timeout=*/0) > 0;
}

bool Exists(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

}  // namespace tessera

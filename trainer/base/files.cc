#include "trainer/base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "parallel/status.h"

namespace tessera {

std::string WithHome(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return home != nullptr && (path == "~" || path.starts_with("~/")) ? home + path.substr(1) : path;
}

absl::Status SyncToDisk(const std::filesystem::path& path) {
  const int fd = open(path.empty() ? "." : path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return absl::UnavailableError(DescribeFileError("write", path));
  const absl::Cleanup close_file = [fd] { close(fd); };
  // EINVAL is from a file system that has nothing to sync a folder with.
  if (fsync(fd) == 0 || errno == EINVAL) return absl::OkStatus();
  return absl::UnavailableError(DescribeFileError("write", path));
}

std::string DescribeFileError(std::string_view verb, const std::filesystem::path& file) {
  const std::string cause = std::generic_category().message(errno);
  return absl::StrCat("Cannot ", verb, " ", file.string(), ": ", cause, ".");
}

absl::StatusOr<std::string> ReadFileWhole(const std::filesystem::path& file, int64_t most_bytes) {
  const int fd = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return BadInput(DescribeFileError("read", file));
  const absl::Cleanup close_file = [fd] { close(fd); };
  std::string content;
  std::array<char, 1 << 14> block{};
  while (std::ssize(content) <= most_bytes) {
    const ssize_t count = read(fd, block.data(), block.size());
    if (count == 0) return content;
    if (count > 0) {
      content.append(block.data(), count);
    } else if (errno != EINTR) {
      return BadInput(DescribeFileError("read", file));
    }
  }
  return BadInput(file.string(), " is longer than the limit of ", most_bytes, " bytes.");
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

}  // namespace tessera

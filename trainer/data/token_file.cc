#include "trainer/data/token_file.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "parallel/status.h"
#include "trainer/files.h"

namespace tessera {
namespace {

absl::StatusOr<std::vector<std::string>> Expand(const std::string& pattern) {
  std::error_code error;
  if (std::filesystem::exists(pattern, error)) return std::vector{pattern};  // Even with a [ in it.
  if (absl::StrContains(pattern, "**")) {
    return BadInput("\"", pattern,
                    "\" has a **, but a pattern does not descend into folders. List one for each "
                    "depth, such as [\"a/*.txt\", \"a/*/*.txt\"].");
  }
  glob_t found{};
  const absl::Cleanup free_found = [&] { globfree(&found); };
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &found) != 0) {
    return BadInput("No file matches \"", pattern, "\"",
                    pattern.starts_with('/') || pattern.starts_with('~')
                        ? ""
                        : " in " + std::filesystem::current_path(error).string(),
                    ".");
  }
  std::vector<std::string> names(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::ranges::sort(names);  // By bytes: the locale may differ between hosts.
  return names;
}

absl::StatusOr<TokenFile> Open(const std::string& name) {
  const int fd = open(name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return BadInput(DescribeFileError("read", name));
  const absl::Cleanup close_file = [fd] { close(fd); };
  struct stat facts{};
  if (fstat(fd, &facts) != 0) return BadInput(DescribeFileError("read", name));
  if (S_ISDIR(facts.st_mode)) {
    return BadInput(name, " is a folder. For the text in it, write \"",
                    (std::filesystem::path(name) / "*.txt").string(), "\".");
  }
  if (!S_ISREG(facts.st_mode)) return BadInput(name, " is not a regular file.");
  if (!absl::EndsWithIgnoreCase(name, ".txt")) {
    return BadInput(
        name, " is not a .txt file. To train on its bytes, give it or a link to it that ending.");
  }
  const auto size = static_cast<size_t>(facts.st_size);
  const std::pair identity(facts.st_dev, facts.st_ino);
  if (size == 0) return TokenFile{.name = name, .identity = identity};
  void* const bytes = mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  if (bytes == MAP_FAILED) return BadInput(DescribeFileError("map", name));
  return TokenFile{name,
                   {static_cast<const uint8_t*>(bytes), size},
                   std::shared_ptr<void>(bytes, [size](void* start) { munmap(start, size); }),
                   identity};
}

}  // namespace

absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(const std::vector<std::string>& patterns) {
  std::vector<TokenFile> files;
  for (const std::string& pattern : patterns) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, Expand(pattern));
    for (const std::string& name : names) {
      TESSERA_ASSIGN_OR_RETURN(files.emplace_back(), Open(name));
    }
  }
  return files;
}

}  // namespace tessera

#include "parallel/backends/mapping.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <tuple>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"

namespace tessera {

absl::StatusOr<std::shared_ptr<std::byte>> MapShared(int fd, int64_t offset, int64_t bytes) {
  static std::mutex mutex;
  static absl::NoDestructor<std::map<std::tuple<ino_t, int64_t, int64_t>, std::weak_ptr<std::byte>>>
      mapped;

  struct stat file{};
  if (fstat(fd, &file) != 0) return absl::ErrnoToStatus(errno, "Cannot find shared memory");
  const std::scoped_lock lock(mutex);
  std::erase_if(*mapped, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<std::byte>& known = (*mapped)[{file.st_ino, offset, bytes}];
  if (std::shared_ptr<std::byte> memory = known.lock()) return memory;

  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  if (address == MAP_FAILED) {
    return absl::ErrnoToStatus(errno,
                               absl::StrCat("Cannot map ", bytes, " bytes of shared memory"));
  }
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(address),
                                    [bytes](std::byte* first) { munmap(first, bytes); });
  known = memory;
  return memory;
}

}  // namespace tessera

#include "parallel/backends/window.h"

#include <ATen/ATen.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <map>
#include <mutex>
#include <tuple>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "parallel/range.h"

namespace tessera {
namespace {

constexpr int64_t kMaxPageBytes = 64 << 10;

}  // namespace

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

Window::Window(int fd, int64_t offset, int members, int self)
    : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)),
      end_(RoundUp(offset, kMaxPageBytes)),
      members_(members),
      self_(self) {
  TORCH_CHECK(fd_ >= 0, "Cannot keep shared memory open: ", c10::utils::str_error(errno));
}

Window::~Window() { close(fd_); }

std::vector<at::Tensor> Window::Next(int64_t bytes) {
  if (!memory_ || bytes > capacity_) Grow(bytes);
  turn_ = 1 - turn_;
  std::vector<at::Tensor> buffers;
  buffers.reserve(members_);
  for (int64_t member = 0; member < members_; ++member) {
    buffers.push_back(at::from_blob(
        memory_.get() + (2 * member + turn_) * capacity_, {bytes}, [kept = memory_](void*) {},
        at::kByte));
  }
  return buffers;
}

// Peers may still be reading the old buffers, so the new buffers are placed after them in the file.
void Window::Grow(int64_t bytes) {
  capacity_ =
      std::max(kMaxPageBytes, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))));
  const int64_t size = 2 * capacity_ * members_;
  // Unlike ftruncate, posix_fallocate cannot shrink a file that a peer has grown further.
  const int error = posix_fallocate(fd_, end_ + 2 * capacity_ * (self_ + 1) - 1, 1);
  TORCH_CHECK(error == 0, "Cannot grow shared memory by ", size,
              " bytes: ", c10::utils::str_error(error));
  const auto memory = MapShared(fd_, end_, size);
  TORCH_CHECK(memory.ok(), memory.status().message());
  memory_ = *memory;
  end_ += size;
}

}  // namespace tessera

#include "parallel/backends/window.h"

#include <ATen/ATen.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "parallel/backends/mapping.h"
#include "parallel/range.h"

namespace tessera {
namespace {

constexpr int64_t kLargestPage = 64 << 10;

}  // namespace

Window::Window(int fd, int64_t offset, int members, int self)
    : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)),
      end_(RoundUp(offset, kLargestPage)),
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

// Peers may still be reading the old buffers, so the new ones lie behind them.
void Window::Grow(int64_t bytes) {
  capacity_ =
      std::max(kLargestPage, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))));
  const int64_t size = 2 * capacity_ * members_;
  // Unlike ftruncate, it cannot shrink a file that a peer has grown further.
  const int error = posix_fallocate(fd_, end_ + 2 * capacity_ * (self_ + 1) - 1, 1);
  TORCH_CHECK(error == 0, "Cannot grow shared memory by ", size,
              " bytes: ", c10::utils::str_error(error));
  const auto memory = MapShared(fd_, end_, size);
  TORCH_CHECK(memory.ok(), memory.status().message());
  memory_ = *memory;
  end_ += size;
}

}  // namespace tessera

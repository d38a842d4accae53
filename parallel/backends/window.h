// Shared-memory buffers that each member of a group writes and its peers read in place, without a
// copy. They implement Group::SharedBuffers.
#pragma once

#include <ATen/core/Tensor.h>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>
#include "absl/status/statusor.h"

namespace tessera {

// Maps `bytes` bytes of the file at `offset`. They stay mapped while the returned pointer or a copy
// of it lives. Members that are threads of one process get the same address, without which
// ThreadSanitizer could not see a race between them.
absl::StatusOr<std::shared_ptr<std::byte>> MapShared(int fd, int64_t offset, int64_t bytes);

class Window {
 public:
  // `fd` is the file that all members have open. The window places its buffers from `offset` on,
  // and grows the file as needed. It duplicates `fd`, so the caller may close it.
  Window(int fd, int64_t offset, int members, int self);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // Returns one buffer for each member, as Group::SharedBuffers does. All members ask for the same
  // sizes, so they agree on the offsets without communicating.
  std::vector<at::Tensor> Next(int64_t bytes);

 private:
  void Grow(int64_t bytes);

  int fd_;
  int64_t end_;  // The end of the file, where the next buffers will go.
  int members_;
  int self_;
  int64_t capacity_ = 0;  // The bytes in one buffer. Each member has two, used alternately.
  int64_t turn_ = 0;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace tessera

// Buffers that the members of a group read in each other's memory, in place.
#pragma once

#include <ATen/core/Tensor.h>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>
#include "absl/status/statusor.h"

namespace tessera {

// It stays mapped while the result or a copy of it lives. Members that are threads of one process
// get the same address, without which ThreadSanitizer could not see a race between them.
absl::StatusOr<std::shared_ptr<std::byte>> MapShared(int fd, int64_t offset, int64_t bytes);

class Window {
 public:
  // It grows the file that all members have open, from `offset` on, and keeps its own descriptor.
  Window(int fd, int64_t offset, int members, int self);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // As Group::SharedBuffers. All members ask for the same sizes, and so agree on the places without
  // a word.
  std::vector<at::Tensor> Next(int64_t bytes);

 private:
  void Grow(int64_t bytes);

  int fd_;
  int64_t end_;  // Of the file.
  int members_;
  int self_;
  int64_t capacity_ = 0;  // Of a buffer. Each member has two, which take turns.
  int64_t turn_ = 0;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace tessera

// An index of tensors that lie in files, whole or in pieces, from which any region can be read.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/shard.h"

namespace tessera {

// Tensors go to and from files this many elements at a time, which bounds the memory that it takes.
inline constexpr int64_t kChunkElements = 1 << 19;

struct StoredTensor {
  struct Piece {
    std::string file;
    int64_t offset = 0;  // In bytes, from the start of the file.
    Region region;
  };

  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
  std::vector<Piece> pieces;  // They tile it.
  std::string renamed_from;   // Its name in the state that was saved, if a rule changed that.
};

struct StoredTensors {
  // A flat CPU tensor in the stored dtype. It reads no other bytes than the region's.
  absl::StatusOr<at::Tensor> Read(const std::string& name, const Region& region) const;

  std::filesystem::path folder;
  std::map<std::string, StoredTensor> tensors;
};

// Of a contiguous CPU tensor.
inline std::string_view BytesOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace tessera

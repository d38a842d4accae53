// An index of tensors that are stored in files, whole or in pieces. Any region of a tensor can be
// read, however the tensor was split.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/shard.h"

namespace tessera {

// Tensors are read and written in chunks of this many elements, which bounds the memory needed.
inline constexpr int64_t kChunkElements = 1 << 19;

struct StoredTensor {
  struct Piece {
    std::string file;
    int64_t offset = 0;  // In bytes, from the start of the file.
    Region region;
  };

  using Ranges = std::vector<Range>;  // One for each dim, and none empty.
  using Reader = std::function<absl::StatusOr<at::Tensor>(const Ranges&)>;

  // A tensor that has no pieces. `reader` computes any part of it, as from other stored tensors.
  static StoredTensor Computed(at::ScalarType dtype, std::vector<int64_t> shape, Reader reader);

  // Returns that part, in its shape. The pieces' files must have absolute paths.
  absl::StatusOr<at::Tensor> Read(const Ranges& ranges) const;

  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
  std::vector<Piece> pieces;  // They cover the tensor exactly once.
  std::string renamed_from;   // Its name in the state that was saved, if a rule changed that.
  Reader reader;
  bool keeps_dtype = false;  // Whether an export leaves it uncast.
};

struct StoredTensors {
  // Returns the region as a flat CPU tensor in the stored dtype. Reads only the region's bytes.
  absl::StatusOr<at::Tensor> Read(const std::string& name, const Region& region) const;
  // All of a tensor, in its own shape.
  absl::StatusOr<at::Tensor> ReadWhole(const std::string& name) const;

  // Lets the tensors be read without `folder`, and so be moved to other StoredTensors.
  void UseAbsolutePaths();

  std::filesystem::path folder;
  std::map<std::string, StoredTensor> tensors;
};

// A view of the bytes of a contiguous CPU tensor.
inline std::string_view BytesOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace tessera

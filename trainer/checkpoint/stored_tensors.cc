#include "trainer/checkpoint/stored_tensors.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/large_file.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// A run of elements that is contiguous both in a stored piece and in the wanted region.
struct ContiguousRun {
  int64_t in_piece = 0;
  int64_t in_wanted = 0;
  int64_t length = 0;
};

std::vector<ContiguousRun> Shared(const Region& piece, const Region& wanted) {
  std::vector<ContiguousRun> stretches;
  const auto add = [&](const ContiguousRun& next) {
    if (!stretches.empty() &&
        stretches.back().in_piece + stretches.back().length == next.in_piece &&
        stretches.back().in_wanted + stretches.back().length == next.in_wanted) {
      stretches.back().length += next.length;
    } else {
      stretches.push_back(next);
    }
  };
  int64_t in_wanted = 0;
  wanted.box.ForEachRun(wanted.elements, [&](Range run) {
    const Range elements = piece.Within(run).elements;
    int64_t in_piece = elements.begin - piece.elements.begin;
    piece.box.ForEachRun(elements, [&](Range both) {
      add({in_piece, in_wanted + both.begin - run.begin, both.size()});
      in_piece += both.size();
    });
    in_wanted += run.size();
  });
  return stretches;
}

absl::StatusOr<at::Tensor> ReadPieces(const StoredTensor& tensor,
                                      const std::filesystem::path& folder, const Region& region) {
  at::Tensor values = at::empty({region.size()}, tensor.dtype);
  const int64_t width = values.element_size();
  for (const StoredTensor::Piece& piece : tensor.pieces) {
    const std::vector<ContiguousRun> stretches = Shared(piece.region, region);
    if (stretches.empty()) continue;
    TESSERA_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(folder / piece.file));
    for (const auto& [in_piece, in_wanted, length] : stretches) {
      TESSERA_RETURN_IF_ERROR(file.Read(piece.offset + in_piece * width, length * width,
                                        static_cast<char*>(values.data_ptr()) + in_wanted * width));
    }
  }
  return values;
}

// Reads the region as a few boxes, each the largest that starts at the next element.
absl::StatusOr<at::Tensor> ReadComputed(const StoredTensor& tensor, const Region& region) {
  std::vector<at::Tensor> parts = {at::empty({0}, tensor.dtype)};
  for (int64_t next = region.elements.begin; next < region.elements.end;) {
    StoredTensor::Ranges ranges = region.box.ranges;
    int64_t count = 1;   // The box's elements so far.
    int64_t stride = 1;  // The region's elements for one index of this dim.
    for (Range& range : std::views::reverse(ranges)) {
      const int64_t size = range.size();
      const int64_t index = next / stride % size;
      const int64_t taken =
          count == stride ? std::min(size - index, (region.elements.end - next) / stride) : 1;
      range = {range.begin + index, range.begin + index + taken};
      count *= taken;
      stride *= size;
    }
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, tensor.reader(ranges));
    parts.push_back(values.to(tensor.dtype).reshape({count}));
    next += count;
  }
  return at::cat(parts);
}

}  // namespace

StoredTensor StoredTensor::Computed(at::ScalarType dtype, std::vector<int64_t> shape,
                                    Reader reader) {
  return {.dtype = dtype, .shape = std::move(shape), .reader = std::move(reader)};
}

absl::StatusOr<at::Tensor> StoredTensor::Read(const Ranges& ranges) const {
  if (reader) return reader(ranges);
  const Box box{shape, ranges};
  TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, ReadPieces(*this, {}, {box, {0, box.Numel()}}));
  return values.view(box.Shape());
}

absl::StatusOr<at::Tensor> StoredTensors::Read(const std::string& name,
                                               const Region& region) const {
  const StoredTensor& tensor = tensors.at(name);
  TORCH_CHECK(region.whole_shape() == tensor.shape, name, " has another shape");
  return tensor.reader ? ReadComputed(tensor, region) : ReadPieces(tensor, folder, region);
}

absl::StatusOr<at::Tensor> StoredTensors::ReadWhole(const std::string& name) const {
  const std::vector<int64_t>& shape = tensors.at(name).shape;
  TESSERA_ASSIGN_OR_RETURN(const at::Tensor flat, Read(name, Region::Whole(shape)));
  return flat.view(shape);
}

void StoredTensors::UseAbsolutePaths() {
  const std::filesystem::path root = std::filesystem::absolute(folder.empty() ? "." : folder);
  for (auto& [name, tensor] : tensors) {
    for (StoredTensor::Piece& piece : tensor.pieces) piece.file = root / piece.file;
  }
}

}  // namespace tessera

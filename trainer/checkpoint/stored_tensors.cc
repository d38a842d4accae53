#include "trainer/checkpoint/stored_tensors.h"

#include <ATen/ATen.h>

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

}  // namespace

absl::StatusOr<at::Tensor> StoredTensors::Read(const std::string& name,
                                               const Region& region) const {
  const StoredTensor& tensor = tensors.at(name);
  TORCH_CHECK(region.whole_shape() == tensor.shape, name, " has another shape");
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

}  // namespace tessera

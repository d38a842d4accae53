// Stored tensors that are rearranged from others as they are read. Like a stored tensor, a view
// reads only the part that is asked for, so a model of any size converts in little memory.
//
//   const StoredTensor queries = Narrowed(Transposed(qkv), /*dim=*/0, {0, dim});
//
// A view holds copies of its sources, whose files must have absolute paths: see
// StoredTensors::UseAbsolutePaths. The caller checks that the shapes suit the view.
#pragma once

#include <cstdint>
#include <vector>

#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

// Every `step`-th index of `range` along `dim`.
StoredTensor Narrowed(const StoredTensor& x, size_t dim, Range range, int64_t step = 1);

// Entry `index` of dim 0, without that dim.
StoredTensor Selected(const StoredTensor& x, int64_t index);

// Swaps the last two dims.
StoredTensor Transposed(const StoredTensor& x);

// These join tensors of one dtype: along dim 0, along a new dim 0, and in turns along `dim`.
StoredTensor Concatenated(const std::vector<StoredTensor>& parts);
StoredTensor Stacked(const std::vector<StoredTensor>& parts);
StoredTensor Interleaved(const StoredTensor& even, const StoredTensor& odd, size_t dim);

// The mean of floating-point tensors of one shape, in at least float32.
StoredTensor Averaged(const std::vector<StoredTensor>& parts);

}  // namespace tessera

#include "trainer/checkpoint/tensor_views.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "parallel/status.h"

namespace tessera {
namespace {

using Ranges = StoredTensor::Ranges;
using TensorOrError = absl::StatusOr<at::Tensor>;

StoredTensor Unsqueezed(const StoredTensor& x) {
  std::vector<int64_t> shape = x.shape;
  shape.insert(shape.begin(), 1);
  return StoredTensor::Computed(x.dtype, shape, [x](const Ranges& ranges) -> TensorOrError {
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, x.Read({ranges.begin() + 1, ranges.end()}));
    return values.unsqueeze(0);
  });
}

}  // namespace

StoredTensor Narrowed(const StoredTensor& x, size_t dim, Range range, int64_t step) {
  std::vector<int64_t> shape = x.shape;
  shape[dim] = CeilDiv(range.size(), step);
  return StoredTensor::Computed(x.dtype, shape, [=](Ranges ranges) -> TensorOrError {
    const auto [begin, end] = ranges[dim];
    ranges[dim] = {range.begin + begin * step, range.begin + (end - 1) * step + 1};
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, x.Read(ranges));
    return values.slice(static_cast<int64_t>(dim), std::nullopt, std::nullopt, step);
  });
}

StoredTensor Selected(const StoredTensor& x, int64_t index) {
  const auto read = [=](Ranges ranges) -> TensorOrError {
    ranges.insert(ranges.begin(), {index, index + 1});
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, x.Read(ranges));
    return values[0];
  };
  return StoredTensor::Computed(x.dtype, {x.shape.begin() + 1, x.shape.end()}, read);
}

StoredTensor Transposed(const StoredTensor& x) {
  const auto swapped = [](auto dims) {
    std::iter_swap(dims.end() - 2, dims.end() - 1);
    return dims;
  };
  return StoredTensor::Computed(
      x.dtype, swapped(x.shape), [=](const Ranges& ranges) -> TensorOrError {
        TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, x.Read(swapped(ranges)));
        return values.mT();
      });
}

StoredTensor Concatenated(const std::vector<StoredTensor>& parts) {
  std::vector<int64_t> shape = parts[0].shape;
  shape[0] = 0;
  for (const StoredTensor& part : parts) shape[0] += part.shape[0];
  return StoredTensor::Computed(parts[0].dtype, shape, [parts](Ranges ranges) -> TensorOrError {
    const Range wanted = ranges[0];
    std::vector<at::Tensor> values;
    for (int64_t first = 0; const StoredTensor& part : parts) {
      ranges[0] = {std::max<int64_t>(wanted.begin - first, 0),
                   std::min(wanted.end - first, part.shape[0])};
      first += part.shape[0];
      if (ranges[0].begin >= ranges[0].end) continue;
      TESSERA_ASSIGN_OR_RETURN(values.emplace_back(), part.Read(ranges));
    }
    return at::cat(values);
  });
}

StoredTensor Stacked(const std::vector<StoredTensor>& parts) {
  std::vector<StoredTensor> rows(parts.size());
  std::ranges::transform(parts, rows.begin(), Unsqueezed);
  return Concatenated(rows);
}

StoredTensor Interleaved(const StoredTensor& even, const StoredTensor& odd, size_t dim) {
  std::vector<int64_t> shape = even.shape;
  shape[dim] *= 2;
  return StoredTensor::Computed(even.dtype, shape, [=](Ranges ranges) -> TensorOrError {
    const Range wanted = ranges[dim];
    ranges[dim] = {wanted.begin / 2, CeilDiv(wanted.end, 2)};
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor first, even.Read(ranges));
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor second, odd.Read(ranges));
    const auto along = static_cast<int64_t>(dim);
    return at::stack({first, second}, along + 1)
        .flatten(along, along + 1)
        .narrow(along, wanted.begin % 2, wanted.size());
  });
}

StoredTensor Averaged(const std::vector<StoredTensor>& parts) {
  const at::ScalarType dtype = at::promoteTypes(parts[0].dtype, at::kFloat);
  return StoredTensor::Computed(
      dtype, parts[0].shape, [=](const StoredTensor::Ranges& ranges) -> absl::StatusOr<at::Tensor> {
        at::Tensor sum;
        for (const StoredTensor& part : parts) {
          TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, part.Read(ranges));
          sum = sum.defined() ? sum + values : values.to(at::kDouble);
        }
        return (sum / std::ssize(parts)).to(dtype);
      });
}

}  // namespace tessera

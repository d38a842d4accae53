#include "trainer/families/hugging_face/quantized.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "base/format.h"
#include "parallel/status.h"

namespace tessera {
namespace {

constexpr const char* kQuantization = "quantization_config";
constexpr const char* kBlockSize = "weight_block_size";

// A scale of one byte is a power of two.
at::Tensor ScalesAsFloats(const at::Tensor& scales) {
  return scales.scalar_type() == at::kByte ? at::exp2(scales.to(at::kFloat) - 127)
                                           : scales.to(at::kFloat);
}

// One scale covers `block` elements of each of the last two dims. The last block may be cut short.
StoredTensor FromBlockScaled(const StoredTensor& values, const StoredTensor& scales,
                             std::array<int64_t, 2> block) {
  const auto read = [=](const StoredTensor::Ranges& ranges) -> absl::StatusOr<at::Tensor> {
    const size_t rows = ranges.size() - 2;
    StoredTensor::Ranges blocks = ranges;
    for (size_t i = 0; i < 2; ++i) {
      blocks[rows + i] = {ranges[rows + i].begin / block.at(i),
                          CeilDiv(ranges[rows + i].end, block.at(i))};
    }
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor stored, scales.Read(blocks));
    at::Tensor factors = ScalesAsFloats(stored);
    for (size_t i = 0; i < 2; ++i) {
      const auto [begin, end] = ranges[rows + i];
      factors = factors.index_select(
          static_cast<int64_t>(rows + i),
          at::arange(begin, end, at::kLong).floor_divide(block.at(i)) - blocks[rows + i].begin);
    }
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor quantized, values.Read(ranges));
    return quantized.to(at::kFloat) * factors;
  };
  return StoredTensor::Computed(at::kFloat, values.shape, read);
}

// `blocks` is [..., rows, groups, 16], with two E2M1 values in a byte, the low half first. Each
// group of 32 has a scale. The result is [..., rows, 32 * groups].
StoredTensor FromMxfp4(const StoredTensor& blocks, const StoredTensor& scales) {
  constexpr int64_t kGroup = 32;
  const auto read = [=](StoredTensor::Ranges ranges) -> absl::StatusOr<at::Tensor> {
    const Range wanted = ranges.back();
    ranges.back() = {wanted.begin / kGroup, CeilDiv(wanted.end, kGroup)};
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor exponents, scales.Read(ranges));
    ranges.push_back({0, kGroup / 2});
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor bytes, blocks.Read(ranges));
    const at::Tensor magnitudes = at::tensor({0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}, at::kFloat);
    const at::Tensor codes = at::stack({bytes % 16, bytes.floor_divide(16)}, -1).flatten(-2);
    return (at::cat({magnitudes, -magnitudes}).take(codes.to(at::kLong)) *
            ScalesAsFloats(exponents).unsqueeze(-1))
        .flatten(-2)
        .narrow(-1, wanted.begin % kGroup, wanted.size());
  };
  std::vector<int64_t> shape = scales.shape;
  shape.back() *= kGroup;
  return StoredTensor::Computed(at::kFloat, shape, read);
}

absl::Status ScalesMisfit(const std::string& name) {
  return BadInput("The scales of ", Printable(name), " do not fit its shape and dtype.");
}

absl::Status WidenFp8(const Json& quantization, TensorMap& tensors) {
  std::array<int64_t, 2> usual = {128, 128};
  if (quantization.contains(kBlockSize) && !quantization[kBlockSize].is_null()) {
    usual = quantization[kBlockSize];
  }
  for (const std::string& name : StemsOf(tensors, "_scale_inv")) {
    if (!tensors.contains(name)) continue;
    const StoredTensor values = tensors.at(name);
    StoredTensor scales = Take(tensors, name + "_scale_inv");
    const size_t dims = values.shape.size();
    if (dims < 2 || !at::isFloatingType(values.dtype)) return ScalesMisfit(name);
    while (scales.shape.size() < dims) scales = Stacked({scales});
    std::array<int64_t, 2> block = usual;
    std::vector<int64_t> expected = values.shape;
    for (size_t i = 0; i < 2; ++i) {
      int64_t& size = expected[dims - 2 + i];
      if (scales.shape[dims - 2 + i] == 1) block.at(i) = std::max<int64_t>(size, 1);
      size = CeilDiv(size, block.at(i));
    }
    if (scales.shape != expected) return ScalesMisfit(name);
    tensors[name] = FromBlockScaled(values, scales, block);
  }
  Dropping({"*.activation_scale"}).to_ours(tensors);
  for (const auto& [name, tensor] : tensors) {
    if (tensor.dtype != at::kFloat8_e4m3fn) continue;
    return BadInput(Printable(name), " is in fp8, but has no ", Printable(name), "_scale_inv.");
  }
  return absl::OkStatus();
}

absl::Status WidenMxfp4(TensorMap& tensors) {
  for (const std::string& name : StemsOf(tensors, "_blocks")) {
    if (!tensors.contains(name + "_scales")) continue;
    const StoredTensor blocks = Take(tensors, name + "_blocks");
    const StoredTensor scales = Take(tensors, name + "_scales");
    std::vector<int64_t> expected = scales.shape;
    expected.push_back(16);
    if (expected.size() < 3 || blocks.shape != expected || blocks.dtype != at::kByte ||
        scales.dtype != at::kByte) {
      return ScalesMisfit(name);
    }
    // The unquantized tensor of that name is [experts, in, out].
    tensors[name] = Transposed(FromMxfp4(blocks, scales));
  }
  return absl::OkStatus();
}

}  // namespace

void CheckQuantization(const ConfigKeys& keys) {
  if (keys[kQuantization].empty()) return;
  const ConfigKeys quantization = keys.Inside(kQuantization);
  if (quantization["quant_method"] != "fp8" && quantization["quant_method"] != "mxfp4") {
    keys.Refuse(kQuantization, R"(only the quant_method "fp8" and "mxfp4" are supported)");
  }
  const auto block = quantization.Find<std::vector<int64_t>>(kBlockSize);
  if (block && (block->size() != 2 || std::ranges::min(*block) < 1)) {
    quantization.Refuse(kBlockSize, "must be two sizes");
  }
}

absl::Status WidenQuantized(const Json& config, TensorMap& tensors) {
  TESSERA_RETURN_IF_ERROR(WidenMxfp4(tensors));
  return WidenFp8(config.contains(kQuantization) ? config[kQuantization] : Json(), tensors);
}

}  // namespace tessera

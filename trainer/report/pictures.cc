#include "trainer/report/pictures.h"

#include <ATen/ATen.h>
#include <zlib-ng.h>

#include <string>
#include <string_view>

#include "parallel/range.h"
#include "parallel/status.h"
#include "trainer/base/files.h"
#include "trainer/base/out_folder.h"

namespace tessera {
namespace {

constexpr int64_t kLeastHeight = 384;
constexpr std::string_view kSignature("Software\0Tessera", 16);

std::string BigEndian(uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16),
          static_cast<char>(value >> 8), static_cast<char>(value)};
}

std::string Section(const std::string& type, const std::string& content) {
  const std::string checked = type + content;
  return BigEndian(content.size()) + checked +
         BigEndian(
             zng_crc32_z(0, reinterpret_cast<const uint8_t*>(checked.data()), checked.size()));
}

std::string GreyPng(const at::Tensor& picture) {
  TORCH_CHECK(picture.dim() == 2 && picture.numel() > 0, "A picture is [height, width], not ",
              picture.sizes());
  const int64_t zoom = CeilDiv(kLeastHeight, picture.size(0));
  const at::Tensor pixels = (picture.cpu().to(at::kFloat).nan_to_num().clamp(0, 1) * 255)
                                .round()
                                .to(at::kByte)
                                .repeat_interleave(zoom, 0)
                                .repeat_interleave(zoom, 1);
  const at::Tensor rows =
      at::constant_pad_nd(pixels, {1, 0}).contiguous();  // Each begins with its filter: none.
  size_t bytes = zng_compressBound(rows.nbytes());
  std::string packed(bytes, '\0');
  TORCH_CHECK(zng_compress(reinterpret_cast<uint8_t*>(packed.data()), &bytes,
                           rows.data_ptr<uint8_t>(), rows.nbytes()) == Z_OK,
              "Cannot compress a picture");
  packed.resize(bytes);
  const std::string eight_bit_grey = {8, 0, 0, 0, 0};
  return "\x89PNG\r\n\x1A\n" +
         Section("IHDR", BigEndian(pixels.size(1)) + BigEndian(pixels.size(0)) + eight_bit_grey) +
         Section("tEXt", std::string(kSignature)) + Section("IDAT", packed) + Section("IEND", "");
}

}  // namespace

absl::Status WritePictures(const std::filesystem::path& folder, int64_t step,
                           const Pictures& pictures) {
  for (const auto& [name, picture] : pictures) {
    if (const absl::Status made = CreateFolder(folder); !made.ok()) {
      return Exists(folder) ? absl::AlreadyExistsError(made.message()) : made;
    }
    TESSERA_RETURN_IF_ERROR(
        WriteOwnFile(folder / absl::StrCat(name, "-", step, ".png"), kSignature,
                     [&](std::ostream& stream) { stream << GreyPng(picture); }));
  }
  return absl::OkStatus();
}

bool IsPicture(const std::filesystem::path& file) { return HasSignature(file, kSignature); }

}  // namespace tessera

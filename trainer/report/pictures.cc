#include "trainer/report/pictures.h"

#include <ATen/ATen.h>
#include <png.h>

#include <string>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "base/files.h"
#include "parallel/range.h"
#include "parallel/status.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

constexpr int64_t kMinHeight = 384;
// The key and value of a PNG text chunk that marks the file as Tessera's.
constexpr std::string_view kPngSignature("Software\0Tessera", 16);

void WriteGreyPng(const at::Tensor& picture, std::ostream& stream) {
  TORCH_CHECK(picture.dim() == 2 && picture.numel() > 0, "A picture is [height, width], not ",
              picture.sizes());
  const int64_t zoom = CeilDiv(kMinHeight, picture.size(0));
  const at::Tensor pixels = (picture.cpu().to(at::kFloat).nan_to_num().clamp(0, 1) * 255)
                                .round()
                                .to(at::kByte)
                                .repeat_interleave(zoom, 0)
                                .repeat_interleave(zoom, 1)
                                .contiguous();

  const auto fail = [](png_structp, const char* why) { TORCH_CHECK(false, "libpng: ", why); };
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, nullptr);
  png_infop info = png_create_info_struct(png);
  const absl::Cleanup destroy = [&] { png_destroy_write_struct(&png, &info); };
  const auto write = [](png_structp from, png_bytep bytes, size_t size) {
    static_cast<std::ostream*>(png_get_io_ptr(from))->write(reinterpret_cast<char*>(bytes), size);
  };
  png_set_write_fn(png, &stream, write, [](png_structp) {});
  png_set_IHDR(png, info, pixels.size(1), pixels.size(0), /*bit_depth=*/8, PNG_COLOR_TYPE_GRAY,
               PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  std::string signature(kPngSignature);
  const png_text text{.compression = PNG_TEXT_COMPRESSION_NONE,
                      .key = signature.data(),
                      .text = &signature[signature.find('\0') + 1]};
  png_set_text(png, info, &text, 1);
  png_write_info(png, info);
  for (const at::Tensor& row : pixels.unbind()) png_write_row(png, row.data_ptr<uint8_t>());
  png_write_end(png, nullptr);
}

}  // namespace

absl::Status WritePicture(const std::filesystem::path& file, const at::Tensor& picture) {
  return WriteOwnFile(file, kPngSignature,
                      [&](std::ostream& stream) { WriteGreyPng(picture, stream); });
}

absl::Status WritePictures(const std::filesystem::path& folder, int64_t step,
                           const Pictures& pictures) {
  for (const auto& [name, picture] : pictures) {
    if (const absl::Status made = CreateFolder(folder); !made.ok()) {
      return Exists(folder) ? absl::AlreadyExistsError(made.message()) : made;
    }
    TESSERA_RETURN_IF_ERROR(WritePicture(folder / absl::StrCat(name, "-", step, ".png"), picture));
  }
  return absl::OkStatus();
}

bool IsPicture(const std::filesystem::path& file) { return HasSignature(file, kPngSignature); }

}  // namespace tessera

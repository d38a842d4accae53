#include "trainer/data/lines.h"

#include <zlib-ng.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/large_file.h"

namespace tessera {
namespace {

constexpr size_t kMaxLineBytes = size_t{1} << 26;
constexpr size_t kBlockBytes = size_t{1} << 16;

absl::Status ForEachBlock(const std::string& file,
                          const std::function<absl::Status(std::string_view)>& visit) {
  TESSERA_RETURN_IF_ERROR(InputFile::Open(file).status());  // Not all ranks could read a pipe.
  // zlib passes a file through that is not compressed.
  const std::unique_ptr<gzFile_s, decltype(&zng_gzclose)> stream(zng_gzopen(file.c_str(), "rbe"),
                                                                 zng_gzclose);
  if (!stream) return BadInput(DescribeFileError("read", file));
  std::string block(kBlockBytes, '\0');
  while (true) {
    const int count = zng_gzread(stream.get(), block.data(), kBlockBytes);
    int error = Z_OK;
    zng_gzerror(stream.get(), &error);
    if (error == Z_ERRNO) return BadInput(DescribeFileError("read", file));
    if (error != Z_OK) {
      return BadInput(file, " is a gzip file that is ",
                      error == Z_BUF_ERROR ? "cut short." : "damaged.");
    }
    if (count == 0) return absl::OkStatus();
    TESSERA_RETURN_IF_ERROR(visit({block.data(), static_cast<size_t>(count)}));
  }
}

std::string_view Trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of('\0'), text.size()));
  while (!text.empty() && (text.back() == '\0' || absl::ascii_isspace(text.back()))) {
    text.remove_suffix(1);
  }
  return absl::StripPrefix(text, "\xEF\xBB\xBF");
}

}  // namespace

absl::Status ForEachLine(const std::string& file,
                         const std::function<absl::Status(const Line&)>& visit) {
  Line line{file, 1};
  std::string text;
  const auto finish = [&] {
    if (line.number == 1 && (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))) {
      return BadInput(file, " is in UTF-16. Save it as UTF-8.");
    }
    line.text = Trimmed(text);
    absl::Status status = visit(line);
    ++line.number;
    text.clear();
    return status;
  };
  char previous = 0;
  TESSERA_RETURN_IF_ERROR(ForEachBlock(file, [&](std::string_view block) {
    for (const char letter : block) {
      if (letter != '\r' && letter != '\n') {
        text += letter;
      } else if (letter == '\r' || previous != '\r') {
        TESSERA_RETURN_IF_ERROR(finish());
      }
      previous = letter;
    }
    return text.size() <= kMaxLineBytes ? absl::OkStatus()
                                        : line.Error("The line is longer than 64 MiB.");
  }));
  return text.empty() ? absl::OkStatus() : finish();
}

absl::StatusOr<char> FirstCharacterOf(const std::string& file) {
  char first = 0;
  const absl::Status status = ForEachLine(file, [&](const Line& line) {
    if (line.text.empty()) return absl::OkStatus();
    first = absl::StripLeadingAsciiWhitespace(line.text)[0];
    return absl::CancelledError();
  });
  if (!absl::IsCancelled(status)) TESSERA_RETURN_IF_ERROR(status);
  return first;
}

}  // namespace tessera

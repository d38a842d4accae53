#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "parallel/status.h"
#include "trainer/data/tokens/formats.h"

namespace tessera {
namespace {

constexpr std::string_view kNumpyMagic = "\x93NUMPY";
constexpr int64_t kMaxHeaderBytes = 65'536;

// What follows `start` in the header, up to the first of `ends`.
std::optional<std::string> After(const std::string& header, std::string_view start,
                                 const char* ends) {
  const size_t place = header.find(start);
  if (place == std::string::npos) return std::nullopt;
  const size_t begin = place + start.size();
  const size_t end = header.find_first_of(ends, begin);
  return end == std::string::npos ? std::nullopt : std::optional(header.substr(begin, end - begin));
}

std::optional<TokenType> ParseType(std::string_view descr) {
  TokenType type{.is_big_endian = descr.starts_with('>')};
  if (descr.size() == 3 && descr.find_first_of("<>|=") == 0) descr.remove_prefix(1);
  if (descr == "b1") return TokenType{.is_bool = true};
  if (descr.size() != 2 || descr.find_first_of("iu") != 0 || descr.find_first_of("1248") != 1) {
    return std::nullopt;
  }
  type.is_signed = descr[0] == 'i';
  type.width = descr[1] - '0';
  return type;
}

absl::StatusOr<TokenArray> ParseHeader(const DataFile& file, std::string_view raw, int64_t start) {
  const std::string header = absl::StrReplaceAll(raw, {{" ", ""}, {"\n", ""}, {"\"", "'"}});
  const std::optional<std::string> descr = After(header, "'descr':", ",}");
  const std::optional<std::string> order = After(header, "'fortran_order':", ",}");
  const std::optional<std::string> shape = After(header, "'shape':(", ")");
  if (!descr || !shape || (order != "True" && order != "False")) {
    return BadInput(file.name(), " has a damaged NumPy header.");
  }
  const std::optional<TokenType> type =
      ParseType(absl::StripSuffix(absl::StripPrefix(*descr, "'"), "'"));
  if (!type) {
    return BadInput(file.name(), " holds NumPy's ", descr->substr(0, 40),
                    ", but tokens must be integers.");
  }
  int64_t bytes = type->width;
  int long_dims = 0;
  for (const std::string_view text : absl::StrSplit(*shape, ',', absl::SkipEmpty())) {
    int64_t size = 0;  // Python 2 wrote an L after it.
    if (!absl::SimpleAtoi(absl::StripSuffix(text, "L"), &size) || size < 0 ||
        __builtin_mul_overflow(bytes, size, &bytes)) {
      return BadInput(file.name(), " has the impossible shape (", shape->substr(0, 80), ").");
    }
    if (size > 1) ++long_dims;
  }
  if (order == "True" && long_dims > 1) {
    return BadInput(file.name(),
                    " is stored column after column. Save numpy.ascontiguousarray of it.");
  }
  if (const int64_t found = file.size() - start; found != bytes) {
    return BadInput(file.name(), found < bytes ? " is cut short" : " is too long", ": it has ",
                    found, " bytes after its header, which says ", bytes, ".");
  }
  return TokenArray(file, start, bytes / type->width, *type);
}

}  // namespace

bool IsNumpy(std::string_view head) { return head.starts_with(kNumpyMagic); }

absl::StatusOr<TokenArray> ParseNumpy(const DataFile& file) {
  constexpr int64_t kLengthAt = kNumpyMagic.size() + 2;  // After the major and minor version.
  TESSERA_ASSIGN_OR_RETURN(const std::string head, file.ReadHead(kLengthAt + 4));
  if (!IsNumpy(head)) return BadInput(file.name(), " is no NumPy file.");
  const auto cut_short = [&] { return BadInput(file.name(), " is cut short within its header."); };
  if (file.size() < kLengthAt + 4) return cut_short();
  const int version = static_cast<uint8_t>(head[kNumpyMagic.size()]);
  if (version < 1 || version > 3) {
    return BadInput(file.name(), " has NumPy's format ", version, ", and only 1 to 3 are known.");
  }
  const TokenType length_type{.width = version == 1 ? 2 : 4};
  const int64_t length = length_type.Decode(head.substr(kLengthAt))[0];
  if (length > kMaxHeaderBytes) {
    return BadInput(file.name(), " has a header of ", length, " bytes, and the limit is ",
                    kMaxHeaderBytes, ".");
  }
  const Range place{kLengthAt + length_type.width, kLengthAt + length_type.width + length};
  if (place.end > file.size()) return cut_short();
  TESSERA_ASSIGN_OR_RETURN(const std::string header, file.Read(place));
  return ParseHeader(file, header, place.end);
}

}  // namespace tessera

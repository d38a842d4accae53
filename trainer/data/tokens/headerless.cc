#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "parallel/status.h"
#include "trainer/data/tokens/formats.h"

namespace tessera {
namespace {

using Values = std::vector<int64_t>;

constexpr int64_t kWidest = 8;
constexpr int64_t kSpotBytes = 16'384;
constexpr int64_t kMinToJudge = 32;
constexpr std::array kTokenSuffixes = {".bin", ".npy", ".ds", ".tok", ".tokens"};

constexpr const char* kIfText =
    " If it is text, give it to `tessera tokenize`, or end its name with .txt to train on its "
    "bytes.";

TokenArray As(const DataFile& file, int64_t width) {
  return {file, 0, file.size() / width, {.width = width}};
}

std::string NameOf(int64_t width) {
  return absl::AsciiStrToUpper(TokenType{.width = width}.ToString());
}

bool Holds(int64_t width, int64_t vocab_size) {
  return width == kWidest || vocab_size <= int64_t{1} << (8 * width);
}

bool HasTokenSuffix(const DataFile& file) {
  return std::ranges::any_of(kTokenSuffixes, [&](const char* suffix) {
    return absl::EndsWithIgnoreCase(file.name(), suffix);
  });
}

// The byte ranges to sample, aligned so that each begins at a token, whatever the width.
std::vector<Range> Spots(const DataFile& file) {
  std::vector<Range> spots = SpotChecks(CeilDiv(file.size(), kWidest), kSpotBytes / kWidest);
  for (Range& spot : spots)
    spot = {spot.begin * kWidest, std::min(spot.end * kWidest, file.size())};
  return spots;
}

// Returns the maxima of the values at even and at odd indices.
std::array<uint64_t, 2> Largest(const Values& values) {
  std::array<uint64_t, 2> largest{};
  for (size_t i = 0; i < values.size(); ++i) {
    largest[i % 2] = std::max(largest[i % 2], static_cast<uint64_t>(values[i]));
  }
  return largest;
}

// A sample of a file's bytes, and the statistics that reveal the width of its tokens.
class Sample {
 public:
  static absl::StatusOr<Sample> Of(const DataFile& file) {
    Sample sample;
    for (const Range spot : Spots(file)) {
      TESSERA_ASSIGN_OR_RETURN(const std::string bytes, file.Read(spot));
      sample.bytes_ += bytes;
    }
    for (size_t i = 0; const uint8_t byte : sample.bytes_) ++sample.counts_[byte][i++ % 2];
    return sample;
  }

  const std::string& bytes() const { return bytes_; }
  Values As(int64_t width) const { return TokenType{.width = width}.Decode(bytes_); }

  bool LooksWiderThan(int64_t width) const {
    if (width == kWidest || (width == 1 && HasNoControls())) return false;
    if (width == 1 && ChiSquared() > std::max(500.0, static_cast<double>(bytes_.size()) / 20)) {
      return true;
    }
    const Values tokens = As(width);
    const auto [even, odd] = Largest(tokens);
    if (even == 0) return false;
    return std::ssize(tokens) >= 4 * kMinToJudge ? odd <= even / 256
                                                 : tokens.size() >= 4 && odd == 0;
  }

  // Whether the bytes leave no doubt that they are the low and high halves of 16-bit ids.
  bool HasHalves() const {
    const int64_t highest = static_cast<int64_t>(Largest(As(1))[1]);
    if (highest == 0) return true;
    // In a vocabulary of a few hundred, the low bytes need not cover their whole range, but they do
    // take larger values than the high bytes.
    if (highest < 8) return Distinct(/*place=*/0, highest + 1) >= 8;
    return LowBytesSpread() && (Distinct(/*place=*/0, highest + 1) >= 16 || HalvesDiffer());
  }

  // Whether the bytes leave no doubt that they are one-byte values.
  bool HasOnlyBytes() const {
    const auto [low, high] = Largest(As(1));
    if (low <= 1 && high == 1) return true;  // Booleans.
    if (bytes_.size() >= 16 && HasNoControls() && std::max(low, high) < 128) return true;
    if (std::ssize(bytes_) < 8 * kMinToJudge || HasHalves()) return false;
    if (HasNoControls()) return true;
    // 16-bit ids that span this many blocks of 256 would have some low bytes of 128 or more.
    if (low < 128 && Distinct(/*place=*/0) >= 16 && Distinct(/*place=*/1) >= 16) return true;
    return !LowBytesSpread() && !HalvesDiffer();
  }

  // Whether no byte is below '\t', as in text. Wide ids include small ones, whose high bytes are.
  bool HasNoControls() const { return std::ranges::min(As(1)) >= '\t'; }

 private:
  // Measures how much the distribution of bytes at even offsets differs from that at odd offsets.
  // If the distributions are the same, the result is about the number of distinct bytes.
  double ChiSquared() const {
    double score = 0;
    for (const auto& [even, odd] : counts_) {
      score += (even - odd) * (even - odd) / std::max(even + odd, 1.0);
    }
    return score;
  }

  // Whether the bytes at even and at odd offsets differ by more than 6 standard deviations.
  bool HalvesDiffer() const {
    const auto distinct = static_cast<double>(
        std::ranges::count_if(counts_, [](const auto& count) { return count[0] + count[1] > 0; }));
    return ChiSquared() > distinct + 6 * std::sqrt(2 * distinct);
  }

  // The number of different bytes from `first` up, at even (0) or odd (1) places.
  int64_t Distinct(size_t place, int64_t first = 0) const {
    return std::count_if(counts_.begin() + first, counts_.end(),
                         [&](const auto& count) { return count[place] > 0; });
  }

  // Whether the bytes at even offsets fall into every eighth of a byte's range, as the low bytes of
  // ids from a vocabulary above 256 do.
  bool LowBytesSpread() const {
    std::set<size_t> eighths;
    for (size_t byte = 0; byte < counts_.size(); ++byte) {
      if (counts_[byte][0] > 0) eighths.insert(byte / 32);
    }
    return eighths.size() == 8;
  }

  std::string bytes_;
  std::array<std::array<double, 2>, 256> counts_{};  // Of each byte, at even and at odd places.
};

absl::Status RefuseArchives(const DataFile& file, std::string_view head) {
  constexpr auto kMagics = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"\x1F\x8B\x08", "gzip"},
       {"\x28\xB5\x2F\xFD", "Zstandard"},
       {"\xFD"
        "7zXZ",
        "xz"},
       {"PK\x03\x04", "zip"},
       {"PAR1", "Parquet"},
       {"ARROW1", "Arrow"},
       {"\x89HDF\r\n", "HDF5"}});
  for (const auto& [magic, kind] : kMagics) {
    if (head.starts_with(magic)) {
      return BadInput(
          file.name(), " is a ", kind,
          " file, and not tokens. Unpack it, and give any text in it to `tessera tokenize`.");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenFile> Check(const DataFile& file, const Sample& sample, int64_t width,
                                const TokenFileOptions& options) {
  const std::optional<int64_t>& vocab_size = options.vocab_size;
  const auto error = [&](const auto&... what) {
    return BadInput(file.name(), " cannot be ", NameOf(width),
                    ", as data.token_dtype says: ", what...);
  };
  // A small text file that a glob matched by accident may be too short to judge by statistics.
  const bool is_note = !HasTokenSuffix(file) && sample.HasNoControls();
  if (options.check_content && width > 1 && (is_note || sample.HasOnlyBytes())) {
    return error("it looks like text, booleans or one-byte ids.", kIfText,
                 " If the type is right, set data.check_content to false.");
  }
  if (file.size() % width != 0) {
    return error("its ", file.size(), " bytes are no multiple of ", width, ".");
  }
  if (vocab_size && !Holds(width, *vocab_size)) {
    return error("that does not hold a vocabulary of ", *vocab_size, ".");
  }
  int64_t likely = width;
  while (sample.LooksWiderThan(likely)) likely *= 2;
  if (likely > width) {
    return error("every second id would be unlike its neighbours. It looks like ", NameOf(likely),
                 ".");
  }
  return TokenFile{As(file, width), "no header"};
}

absl::Status CheckVocabulary(const TokenArray& tokens, int64_t vocab_size) {
  const int64_t width = tokens.type().width;
  for (const Range spot : Spots(tokens.file())) {
    TESSERA_ASSIGN_OR_RETURN(const Values ids, tokens.Read({spot.begin / width, spot.end / width}));
    const auto id = std::ranges::find_if(ids, [&](int64_t x) { return x < 0 || x >= vocab_size; });
    if (id == ids.end()) continue;
    return BadInput(tokens.file().name(), " has no header, and as ", tokens.type().ToString(),
                    " it has the token ", *id, " at offset ",
                    spot.begin / width + (id - ids.begin()), ", but the model's vocab_size is ",
                    vocab_size, ". Raise that, or if the width is wrong, set data.token_dtype.");
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenFile> Infer(const DataFile& file, const Sample& sample,
                                const TokenFileOptions& options) {
  const std::optional<int64_t>& vocab_size = options.vocab_size;
  const auto error = [&](const auto&... why) {
    return BadInput(
        file.name(), " has no header, and ", why...,
        ". If it holds tokens, set data.token_dtype to UINT8, UINT16, UINT32 or UINT64.", kIfText,
        sample.bytes().find_first_of(">#{") == 0
            ? " Alignments and their manifests need model.evoformer."
            : "");
  };
  if (options.check_content && !HasTokenSuffix(file)) {
    return error("its name ends with none of ", absl::StrJoin(kTokenSuffixes, " "));
  }
  if (!vocab_size) return error("the model states no vocabulary to judge it by");
  if (options.check_content && sample.HasOnlyBytes())
    return error("it looks like text, booleans or one-byte ids");
  int64_t width = 2;  // Never infer 1: any file is valid as one-byte ids.
  while (!Holds(width, *vocab_size) || sample.LooksWiderThan(width)) width *= 2;
  const TokenArray tokens = As(file, width);
  if (tokens.size() < kMinToJudge) return error("too few tokens to tell their width by");
  if (file.size() % width != 0) {
    return error("its ", file.size(), " bytes are no whole number of ", tokens.type().ToString());
  }
  TESSERA_RETURN_IF_ERROR(CheckVocabulary(tokens, *vocab_size));
  if (options.check_content) {
    if (std::ranges::max(sample.As(width)) <= 1) return error("it holds only zeros and ones");
    if (width == 2 && !sample.HasHalves()) return error("its ids may be of one byte or of two");
  }
  return TokenFile{tokens, "no header, width inferred"};
}

}  // namespace

absl::StatusOr<TokenFile> ParseHeaderless(const DataFile& file, const TokenFileOptions& options) {
  if (file.size() == 0) return TokenFile{As(file, 1), "empty"};
  TESSERA_ASSIGN_OR_RETURN(const Sample sample, Sample::Of(file));
  TESSERA_RETURN_IF_ERROR(RefuseArchives(file, sample.bytes()));
  return options.width ? Check(file, sample, *options.width, options)
                       : Infer(file, sample, options);
}

}  // namespace tessera

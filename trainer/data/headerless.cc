#include "trainer/data/headerless.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "parallel/status.h"

namespace tessera {
namespace {

constexpr int64_t kWidest = 8;
constexpr int64_t kSpotLength = 4096;
constexpr int64_t kFewestToJudge = 32;

TokenArray As(const MappedFile& file, int64_t width) {
  return {file, 0, std::ssize(file.bytes) / width, {.width = width}};
}

std::string NameOf(int64_t width) {
  return absl::AsciiStrToUpper(TokenType{.width = width}.ToString());
}

bool Holds(int64_t width, int64_t vocab_size) {
  return width == kWidest || vocab_size <= int64_t{1} << (8 * width);
}

// UTF-8 with no control characters, which the bytes of tokens soon run into.
bool IsCleanUtf8(std::string_view bytes) {
  int continuations = 0;
  for (const char letter : bytes) {
    const int ones = std::countl_one(static_cast<uint8_t>(letter));
    if ((ones == 1) != (continuations > 0) || ones > 4) return false;
    if (absl::ascii_iscntrl(letter) && !absl::ascii_isspace(letter)) return false;
    continuations = ones == 1 ? continuations - 1 : std::max(0, ones - 1);
  }
  return true;
}

bool LooksLikeText(std::string_view bytes) {
  bytes = bytes.substr(0, kSpotLength);
  const int64_t plain = std::ranges::count_if(bytes, [](char letter) {
    return absl::ascii_isprint(letter) || absl::ascii_isspace(letter);
  });
  return std::ssize(bytes) >= kFewestToJudge &&
         (IsCleanUtf8(bytes) || 10 * plain >= 9 * std::ssize(bytes));
}

absl::Status RefuseOtherContent(const MappedFile& file, bool may_be_text) {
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
    if (file.bytes.starts_with(magic)) {
      return BadInput(
          file.name, " is a ", kind,
          " file, and not tokens. Unpack it, and give any text in it to //tools:tokenize.");
    }
  }
  if (may_be_text || !LooksLikeText(file.bytes)) return absl::OkStatus();
  return BadInput(file.name,
                  " is text, and not tokens. Give it to //tools:tokenize. To train on its bytes, "
                  "end its name with .txt or set data.token_dtype to UINT8.",
                  file.bytes.find_first_of(">#{") == 0
                      ? " Alignments and their manifests need model.evoformer."
                      : "");
}

// The largest values at even and at odd places.
std::array<uint64_t, 2> Largest(const TokenArray& tokens) {
  std::array<uint64_t, 2> largest{};
  for (const Range spot : SpotChecks(tokens.size(), kSpotLength)) {
    for (int64_t i = spot.begin; i < spot.end; ++i) {
      largest[i % 2] = std::max(largest[i % 2], static_cast<uint64_t>(tokens[i]));
    }
  }
  return largest;
}

// Whether the bytes at even and at odd places are of different kinds, by a chi-squared test. Bytes
// of one kind score about 256 at most, and the halves of 16-bit ids a good share of their number.
bool Alternates(const TokenArray& bytes) {
  std::array<std::array<double, 2>, 256> counts{};
  double total = 0;
  for (const Range spot : SpotChecks(bytes.size(), kSpotLength)) {
    for (int64_t i = spot.begin; i < spot.end; ++i, ++total) ++counts[bytes[i]][i % 2];
  }
  double score = 0;
  for (const auto& [even, odd] : counts) {
    score += (even - odd) * (even - odd) / std::max(even + odd, 1.0);
  }
  return score > std::max(500.0, total / 20);
}

bool LooksWider(const TokenArray& tokens) {
  if (tokens.type().width == 1 && Alternates(tokens)) return true;
  const auto [even, odd] = Largest(tokens);
  if (tokens.type().width == kWidest || even == 0) return false;
  return tokens.size() >= 4 * kFewestToJudge ? odd <= even / 256 : tokens.size() >= 4 && odd == 0;
}

absl::StatusOr<TokenFile> Check(const MappedFile& file, int64_t width,
                                std::optional<int64_t> vocab_size) {
  const auto error = [&](const auto&... what) {
    return BadInput(file.name, " cannot be ", NameOf(width),
                    ", as data.token_dtype says: ", what...);
  };
  if (std::ssize(file.bytes) % width != 0) {
    return error("its ", file.bytes.size(), " bytes are no multiple of ", width, ".");
  }
  if (vocab_size && !Holds(width, *vocab_size)) {
    return error("that does not hold a vocabulary of ", *vocab_size, ".");
  }
  int64_t likely = width;
  while (LooksWider(As(file, likely))) likely *= 2;
  if (likely > width) {
    return error("every second id would be unlike its neighbours. It looks like ", NameOf(likely),
                 ".");
  }
  return TokenFile{As(file, width), "no header"};
}

absl::StatusOr<TokenFile> Infer(const MappedFile& file, std::optional<int64_t> vocab_size) {
  const auto error = [&](const auto&... why) {
    return BadInput(file.name, " has no header, and ", why...,
                    ". Set data.token_dtype to UINT8, UINT16, UINT32 or UINT64.");
  };
  if (!vocab_size) return error("the model states no vocabulary to judge it by");
  int64_t width = 2;  // Any file at all would pass for bytes.
  while (!Holds(width, *vocab_size) || LooksWider(As(file, width))) width *= 2;
  const TokenArray tokens = As(file, width);
  const uint64_t largest = std::ranges::max(Largest(tokens));
  if (tokens.size() < kFewestToJudge || largest == 0) {
    return error("too few tokens to tell their width by");
  }
  if (std::ssize(file.bytes) % width != 0) {
    return error("its ", file.bytes.size(), " bytes are no whole number of ",
                 tokens.type().ToString());
  }
  for (const Range spot : SpotChecks(tokens.size(), kSpotLength)) {
    for (int64_t i = spot.begin; i < spot.end; ++i) {
      if (tokens[i] >= 0 && tokens[i] < *vocab_size) continue;
      return BadInput(file.name, " has no header, and as ", tokens.type().ToString(),
                      " it has the token ", tokens[i], " at offset ", i,
                      ", but the model's vocab_size is ", *vocab_size,
                      ". Raise that, or if the width is wrong, set data.token_dtype.");
    }
  }
  return TokenFile{tokens, "no header, width inferred"};
}

}  // namespace

absl::StatusOr<TokenFile> ParseHeaderless(const MappedFile& file, const TokenFileOptions& options) {
  if (file.bytes.empty()) return TokenFile{As(file, 1), "empty"};
  TESSERA_RETURN_IF_ERROR(RefuseOtherContent(file, /*may_be_text=*/options.width == 1));
  return options.width ? Check(file, *options.width, options.vocab_size)
                       : Infer(file, options.vocab_size);
}

}  // namespace tessera

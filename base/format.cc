#include "base/format.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "parallel/status.h"

namespace tessera {

std::string FormatCount(int64_t count) {
  if (count < 1000) return absl::StrCat(count);
  return absl::StrFormat("%s,%03d", FormatCount(count / 1000), count % 1000);
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  if (bytes < 1 << 20) return absl::StrFormat("%.0f KiB", static_cast<double>(bytes) / 1024);
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? absl::StrFormat("%.0f MiB", mebibytes)
                          : absl::StrFormat("%.1f GiB", mebibytes / 1024);
}

std::string FormatDuration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return absl::StrCat(whole, "s");
  if (whole < 3600) return absl::StrFormat("%dm%02ds", whole / 60, whole % 60);
  return absl::StrFormat("%dh%02dm", whole / 3600, whole / 60 % 60);
}

std::string FormatSeconds(double seconds) {
  if (seconds >= 1) return absl::StrFormat("%.2f s", seconds);
  return absl::StrFormat("%.*f ms", seconds < 0.01 ? 2 : 1, 1e3 * seconds);
}

std::string FormatTable(const Table& table) {
  std::vector<int> widths(table.at(0).size());
  for (const std::vector<std::string>& row : table) {
    for (size_t i = 0; i < widths.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row.at(i).size()));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : table) {
    for (size_t i = 0; i < widths.size(); ++i) {
      absl::StrAppendFormat(&text, "  %*s", i == 0 ? -widths[i] : widths[i], row[i]);
    }
    text += '\n';
  }
  return text;
}

std::string FormatDtype(c10::ScalarType dtype) {
  if (dtype == c10::kFloat) return "float32";
  if (dtype == c10::kHalf) return "float16";
  return dtype == c10::kDouble ? "float64" : absl::AsciiStrToLower(c10::toString(dtype));
}

std::string PrintableLines(std::string_view text) {
  return absl::StrJoin(absl::StrSplit(text, '\n'), "\n",
                       [](std::string* all, std::string_view line) { *all += Printable(line); });
}

std::string ShellWord(std::string_view text) {
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("%+,-./:=@_", letter);
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  if (Printable(text) != text) return absl::StrCat("$'", absl::CEscape(text), "'");
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", R"('\'')"}}), "'");
}

std::string FormatFacts(const Facts& facts) {
  std::string text;
  for (const auto& [name, value] : facts) {
    absl::StrAppendFormat(&text, "%s%-12s%s", text.empty() ? "" : "\n", name + ":",
                          Printable(value));
  }
  return text;
}

}  // namespace tessera

// An HTML page that needs no other file, and has no script.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/format.h"

namespace tessera {

// What shows `text` as it is, in HTML or SVG.
std::string EscapeMarkup(std::string_view text);

// Any text in it is escaped already.
struct Figure {
  std::string markup;
};

// All strings are plain text.
class Page {
 public:
  explicit Page(std::string title) : title_(std::move(title)) {}

  void AddFacts(const Facts& facts);
  void AddTable(const std::string& heading, const Table& table);
  // An empty one is left out.
  void AddFigure(const std::string& heading, const Figure& figure);

  // It replaces no file but another such page.
  static bool IsPage(const std::filesystem::path& file);
  absl::Status Write(const std::filesystem::path& file) const;

 private:
  std::string title_;
  std::string body_;
};

}  // namespace tessera

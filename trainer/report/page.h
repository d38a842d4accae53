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

// Escapes `text` for HTML or SVG.
std::string EscapeMarkup(std::string_view text);

// A piece of HTML or SVG, in which all text is already escaped.
struct Figure {
  std::string markup;
};

// All string arguments are plain text, which the page escapes.
class Page {
 public:
  explicit Page(std::string title) : title_(std::move(title)) {}

  void AddFacts(const Facts& facts, const std::string& heading = "");
  void AddTable(const std::string& heading, const Table& table);
  // An empty figure is left out, with its heading.
  void AddFigure(const std::string& heading, const Figure& figure);

  // Whether Write wrote `file`. Write refuses to replace any other file.
  static bool IsPage(const std::filesystem::path& file);
  absl::Status Write(const std::filesystem::path& file) const;

 private:
  std::string title_;
  std::string body_;
};

}  // namespace tessera

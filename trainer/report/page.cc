#include "trainer/report/page.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "parallel/status.h"

namespace tessera {
namespace {

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1000px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.35em; } h2 { font-size: 1.1em; margin: 1.3em 0 .4em; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.2em; } dt, p { color: #666; } dd, p { margin: 0; overflow-wrap: anywhere; }
table { border-collapse: collapse; } th, td { padding: .15em .8em; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
svg { max-width: 100%; height: auto; vertical-align: top; font-size: 12px; }
</style>
)";

constexpr const char* kPageSignature = "body { font: 15px/1.45 system-ui, sans-serif; color: #222;";

std::string Element(std::string_view tag, std::string_view text) {
  return absl::StrCat("<", tag, ">", EscapeMarkup(Printable(text)), "</", tag, ">");
}

}  // namespace

std::string EscapeMarkup(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

void Page::AddFacts(const Facts& facts, const std::string& heading) {
  if (!heading.empty()) absl::StrAppend(&body_, Element("h2", heading), "\n");
  body_ += "<dl>\n";
  for (const auto& [name, value] : facts) {
    absl::StrAppend(&body_, Element("dt", name), Element("dd", value), "\n");
  }
  body_ += "</dl>\n";
}

void Page::AddTable(const std::string& heading, const Table& table) {
  std::string markup = "<table>\n";
  for (const std::vector<std::string>& row : table) {
    markup += "<tr>";
    for (const std::string& cell : row) markup += Element(&row == table.data() ? "th" : "td", cell);
    markup += "</tr>\n";
  }
  AddFigure(heading, {markup + "</table>"});
}

void Page::AddFigure(const std::string& heading, const Figure& figure) {
  if (!figure.markup.empty()) {
    absl::StrAppend(&body_, Element("h2", heading), "\n", figure.markup, "\n");
  }
}

bool Page::IsPage(const std::filesystem::path& file) { return HasSignature(file, kPageSignature); }

absl::Status Page::Write(const std::filesystem::path& file) const {
  return WriteOwnFile(file, kPageSignature, [this](std::ostream& stream) {
    stream << kHead << Element("title", title_) << '\n'
           << Element("h1", title_) << '\n'
           << body_ << "</html>\n";
  });
}

}  // namespace tessera

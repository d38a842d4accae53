#include "trainer/report/svg.h"

#include <array>

#include "absl/strings/str_format.h"

namespace tessera {

std::string Svg::Colour(size_t number) {
  constexpr std::array kFirst = {"#4c78a8", "#f58518", "#54a24b", "#b279a2",
                                 "#72b7b2", "#eeca3b", "#9d755d", "#ff9da6"};
  constexpr size_t kGoldenAngle = 137;
  return number < kFirst.size() ? kFirst[number]
                                : absl::StrFormat("hsl(%d,50%%,%d%%)", number * kGoldenAngle % 360,
                                                  45 + number % 3 * 12);
}

void Svg::Rectangle(const Box& box, std::string_view colour, std::string_view hint) {
  absl::StrAppendFormat(&markup_,
                        R"(<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s">)", box.x,
                        box.y, box.width, box.height, colour);
  if (!hint.empty()) absl::StrAppendFormat(&markup_, "<title>%s</title>", EscapeMarkup(hint));
  markup_ += "</rect>\n";
}

void Svg::Line(const Points& points, std::string_view colour) {
  absl::StrAppendFormat(&markup_,
                        R"(<polyline fill="none" stroke="%s" stroke-width="1.5" points=")", colour);
  for (const auto& [x, y] : points) absl::StrAppendFormat(&markup_, "%.1f,%.1f ", x, y);
  markup_ += "\"/>\n";
}

void Svg::Text(double x, double y, std::string_view text, Anchor anchor) {
  absl::StrAppendFormat(
      &markup_, R"(<text x="%.1f" y="%.1f" text-anchor="%s" dominant-baseline="central">%s</text>)",
      x, y, std::array{"start", "middle", "end"}[anchor], EscapeMarkup(text));
}

void Svg::Legend(double x, double y,
                 const std::vector<std::pair<std::string, std::string>>& entries) {
  constexpr double kLetterWidth = 7;
  for (const auto& [name, colour] : entries) {
    Rectangle({x, y - 5, 10, 10}, colour);
    Text(x + 14, y, name);
    x += 30 + kLetterWidth * static_cast<double>(name.size());
  }
}

Figure Svg::Finish(double width, double height) const {
  return {absl::StrFormat(R"(<svg width="%.0f" height="%.0f" viewBox="0 0 %.0f %.0f">%s</svg>)",
                          width, height, width, height, markup_)};
}

}  // namespace tessera

// Builds an SVG drawing. Coordinates are pixels from the top left. Text is escaped here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "trainer/report/page.h"

namespace tessera {

class Svg {
 public:
  enum Anchor : uint8_t { kStart, kMiddle, kEnd };
  struct Box {
    double x;
    double y;
    double width;
    double height;
  };
  using Points = std::vector<std::pair<double, double>>;

  // The colour at `number` in a palette. Consecutive colours differ clearly, and the first few look
  // best.
  static std::string Colour(size_t number);

  // `hint` is the tooltip.
  void Rectangle(const Box& box, std::string_view colour, std::string_view hint = "");
  void Line(const Points& points, std::string_view colour);
  void Text(double x, double y, std::string_view text, Anchor anchor = kStart);
  // A row of names, each after its colour.
  void Legend(double x, double y, const std::vector<std::pair<std::string, std::string>>& entries);

  Figure Finish(double width, double height) const;

 private:
  std::string markup_;
};

}  // namespace tessera

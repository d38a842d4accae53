// A drawing, in pixels from its top left. All strings are plain text.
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

  // Neighbours differ clearly, and the first few are the most pleasant.
  static std::string Colour(size_t number);

  // The `hint` shows under the pointer.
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

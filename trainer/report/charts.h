// The SVG charts in the report of a plan or a run. A chart with nothing to show is an empty Figure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "parallel/layout.h"
#include "trainer/report/page.h"
#include "trainer/report/svg.h"
#include "trainer/report/trace.h"

namespace tessera {

struct WideAxis {
  std::string name;  // As the reports call it.
  const Mesh& mesh;
  std::string axis;
};

// The mesh axes with more than one rank, including those of modules that have their own degrees.
std::vector<WideAxis> WideAxes(const Layout& layout);

// For each of the WideAxes, draws the ranks by host, coloured by their group. `hosts` is indexed by
// rank.
Figure DrawMesh(const Layout& layout, const std::vector<int>& hosts);

struct Bar {
  std::string name;
  std::vector<int64_t> bytes;  // By part.
};
Figure DrawBars(const std::vector<std::string>& parts, const std::vector<Bar>& bars,
                std::optional<int64_t> limit = {});

Figure DrawTimeline(const Trace& trace);

struct Curve {
  std::string name;
  Svg::Points points;  // Step and value.
};
// A logarithmic scale leaves out the values that are not above 0.
Figure DrawCurves(std::vector<Curve> curves, bool is_logarithmic = false);

}  // namespace tessera

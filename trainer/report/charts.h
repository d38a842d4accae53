// The pictures of a plan or a run. One that would show nothing is empty.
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

// Those of more than one rank, with those of the modules that have their own.
std::vector<WideAxis> WideAxes(const Layout& layout);

// For each of them, the ranks by host, coloured by their group. `hosts` is by rank.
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
Figure DrawCurves(const std::vector<Curve>& curves);

}  // namespace tessera

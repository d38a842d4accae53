#include "trainer/report/charts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/format.h"

namespace tessera {
namespace {

using Kind = Interval::Kind;

constexpr double kWidth = 1000;
constexpr double kRow = 16;
constexpr const char* kGrid = "#ddd";
constexpr const char* kAlarm = "#e45756";

// Maps values in [least, most] to pixels in [from, to].
struct Scale {
  double operator()(double value) const {
    if (most <= least) return (from + to) / 2;
    const double share = is_logarithmic ? std::log(value / least) / std::log(most / least)
                                        : (value - least) / (most - least);
    return from + share * (to - from);
  }

  // A few round values in [least, most].
  std::vector<double> Ticks(double smallest_step = 0) const {
    if (most <= least) return {least};
    if (is_logarithmic && most > 5 * least) return LogarithmicTicks();
    const double rough = (most - least) / 4;
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    double step = unit;
    for (const double factor : {2, 5}) step = rough >= factor * unit ? factor * unit : step;
    step = std::max(step, smallest_step);
    std::vector<double> ticks;
    for (int i = 0; i < 12; ++i) {
      if (const double tick = (std::ceil(least / step) + i) * step; tick <= most) {
        ticks.push_back(tick);
      }
    }
    return ticks;
  }

  // 1, 2 and 5 times the powers of ten or, over a wide range, only some of those powers.
  std::vector<double> LogarithmicTicks() const {
    const int first = static_cast<int>(std::floor(std::log10(least)));
    const int powers = static_cast<int>(std::floor(std::log10(most))) - first + 1;
    std::vector<double> ticks;
    for (int power = 0; power < powers; power += 1 + powers / 8) {
      for (const double factor : {1, 2, 5}) {
        const double tick = factor * std::pow(10, first + power);
        if ((factor == 1 || powers <= 3) && least <= tick && tick <= most) ticks.push_back(tick);
      }
    }
    return ticks;
  }

  void Cover(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  double from;
  double to;
  double least = std::numeric_limits<double>::infinity();
  double most = -std::numeric_limits<double>::infinity();
  bool is_logarithmic = false;
};

// Draws the groups of one mesh axis, with a column for each host.
Figure DrawAxis(const WideAxis& wide, const std::vector<int>& hosts, int shown_hosts) {
  constexpr double kCell = 10;
  std::vector<size_t> group_of(hosts.size());
  for (size_t number = 0; const std::vector<int>& group : wide.mesh.Groups({wide.axis})) {
    for (const int rank : group) group_of[rank] = number;
    ++number;
  }
  Svg svg;
  const std::string title = absl::StrCat(wide.name, " ", wide.mesh.Size({wide.axis}));
  svg.Text(0, 8, title);
  std::vector<int> filled(shown_hosts);
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    if (hosts[rank] >= shown_hosts) continue;
    const auto [across, down] = std::pair(hosts[rank], filled[hosts[rank]]++);
    const double cell = shown_hosts == 1 ? 2 * kCell : kCell;
    svg.Rectangle({cell * (shown_hosts == 1 ? down : across),
                   18 + cell * (shown_hosts == 1 ? 0 : down), cell - 1, cell - 1},
                  Svg::Colour(group_of[rank]),
                  absl::StrCat("rank ", rank, ", host ", hosts[rank], ", group ", group_of[rank]));
  }
  const int most = std::ranges::max(filled);
  const double width = shown_hosts == 1 ? 2 * kCell * most : kCell * shown_hosts;
  return svg.Finish(std::max(width, 7.0 * static_cast<double>(title.size())) + 10,
                    24 + kCell * (shown_hosts == 1 ? 2 : most));
}

// The events of one row of a timeline.
using Lane = std::vector<const Trace::Event*>;

// Sorts events into lanes, keyed by display order and label. The spans nested directly in the
// pipeline actions are the stages of the model.
std::map<std::pair<int, std::string>, Lane> LanesOf(const std::vector<Trace::Event>& events) {
  std::map<std::pair<int, std::string>, Lane> lanes;
  for (const Trace::Event& event : events) {
    if (event.kind == Kind::kCollective) {
      lanes[{3, event.group}].push_back(&event);
    } else if (event.kind == Kind::kWait) {
      lanes[{2, "waits"}].push_back(&event);
    } else if (event.depth < 2) {
      lanes[{event.depth, event.depth == 0 ? "" : "stages"}].push_back(&event);
    }
  }
  return lanes;
}

std::string ColourOf(const Trace::Event& event) {
  if (event.kind == Kind::kWait) return kAlarm;
  if (event.kind == Kind::kCollective) return Svg::Colour(4);
  if (event.depth > 0) return "#aaa";
  if (event.name.starts_with("forward")) return Svg::Colour(0);
  return Svg::Colour(event.name.starts_with("backward") ? 1 : 2);
}

// Events that are too short to see are drawn together, as wide as they are in sum.
void DrawLane(Svg& svg, const Lane& lane, const Scale& time, double y) {
  double owed = 0;
  for (const Trace::Event* event : lane) {
    owed += time(event->end) - time(event->begin);
    if (owed < 0.5) continue;
    const double gap = owed > 3 ? 0.6 : 0;
    svg.Rectangle(
        {time(event->end) - owed, y, owed - gap, kRow - 3}, ColourOf(*event),
        absl::StrCat(event->name,
                     event->group.empty()
                         ? ""
                         : absl::StrCat(" of ", FormatBytes(event->bytes), " on ", event->group),
                     ", ", FormatSeconds(event->end - event->begin)));
    owed = 0;
  }
}

}  // namespace

std::vector<WideAxis> WideAxes(const Layout& layout) {
  std::vector<WideAxis> axes;
  for (const auto& [name, size] : layout.mesh().axes()) {
    if (size > 1) axes.push_back({name, layout.mesh(), name});
  }
  if (layout.expert_degree() > 1) {
    axes.push_back({Layout::kExpert, layout.mesh(Layout::kMoe), Layout::kExpert});
  }
  for (const Layout::Module module : Layout::kModules) {
    const int degree = layout.tensor_degree(module);
    if (degree > 1 && (module == Layout::kMoe || degree != layout.tensor_degree())) {
      axes.push_back({Layout::NameOf(module), layout.mesh(module), Layout::kTensor});
    }
  }
  return axes;
}

Figure DrawMesh(const Layout& layout, const std::vector<int>& hosts) {
  constexpr int kMaxHosts = 32;
  const int count = std::ranges::max(hosts) + 1;
  Figure figure;
  for (const WideAxis& wide : WideAxes(layout)) {
    figure.markup += DrawAxis(wide, hosts, std::min(count, kMaxHosts)).markup;
  }
  if (figure.markup.empty()) return figure;
  absl::StrAppend(&figure.markup, "<p>A square is a rank, and a colour is a group.",
                  count > 1 ? " A column is a host." : "",
                  count > kMaxHosts ? absl::StrCat(" These are the first ", kMaxHosts, " of ",
                                                   FormatCount(count), ".")
                                    : "",
                  "</p>");
  return figure;
}

Figure DrawBars(const std::vector<std::string>& parts, const std::vector<Bar>& bars,
                std::optional<int64_t> limit) {
  Scale size{
      .from = 130, .to = kWidth - 70, .least = 0, .most = static_cast<double>(limit.value_or(0))};
  const auto total = [](const Bar& bar) { return std::reduce(bar.bytes.begin(), bar.bytes.end()); };
  for (const Bar& bar : bars) size.Cover(static_cast<double>(total(bar)));
  Svg svg;
  std::vector<std::pair<std::string, std::string>> legend;
  legend.reserve(parts.size() + 1);
  for (const std::string& part : parts) legend.emplace_back(part, Svg::Colour(legend.size()));
  double y = 22;
  for (const Bar& bar : bars) {
    svg.Text(size.from - 8, y + kRow / 2 - 1, bar.name, Svg::kEnd);
    double x = size.from;
    for (size_t part = 0; part < bar.bytes.size(); ++part) {
      const double width = size(static_cast<double>(bar.bytes[part])) - size.from;
      svg.Rectangle({x, y, width, kRow - 3}, Svg::Colour(part),
                    absl::StrCat(parts[part], ", ", FormatBytes(bar.bytes[part])));
      x += width;
    }
    svg.Text(x + 6, y + kRow / 2 - 1, FormatBytes(total(bar)));
    y += kRow;
  }
  if (limit) {
    const double x = size(static_cast<double>(*limit));
    svg.Line({{x, 18}, {x, y}}, kAlarm);
    legend.emplace_back("room for " + FormatBytes(*limit), kAlarm);
  }
  svg.Legend(size.from, 8, legend);
  return svg.Finish(kWidth, y + 4);
}

Figure DrawTimeline(const Trace& trace) {
  if (trace.by_rank().empty()) return {};
  Scale time{.from = 130, .to = kWidth - 30};
  for (const auto& [rank, events] : trace.by_rank()) {
    for (const Trace::Event& event : events) {
      time.Cover(event.begin);
      time.Cover(event.end);
    }
  }
  Svg svg;
  svg.Legend(time.from, 8,
             {{"forward", Svg::Colour(0)},
              {"backward", Svg::Colour(1)},
              {"other work", Svg::Colour(2)},
              {"a wait", kAlarm},
              {"a collective", Svg::Colour(4)}});
  double y = 22;
  for (const auto& [rank, events] : trace.by_rank()) {
    const auto lanes = LanesOf(events);
    const bool has_details = lanes.contains({1, "stages"});
    for (const auto& [key, lane] : lanes) {
      if (key.first > 0 && !has_details) break;
      svg.Text(key.first == 0 ? 0 : 12, y + kRow / 2 - 1,
               key.first == 0 ? absl::StrCat("Rank ", rank) : key.second);
      DrawLane(svg, lane, time, y);
      y += kRow;
    }
    if (has_details) y += 6;
  }
  const Scale since{time.from, time.to, 0, time.most - time.least};
  for (const double tick : since.Ticks()) {
    svg.Line({{since(tick), y}, {since(tick), y + 4}}, "#888");
    svg.Text(since(tick), y + 12,
             since.most < 1 ? absl::StrFormat("%g ms", 1e3 * tick) : absl::StrFormat("%g s", tick),
             Svg::kMiddle);
  }
  return svg.Finish(kWidth, y + 22);
}

Figure DrawCurves(std::vector<Curve> curves, bool is_logarithmic) {
  Scale across{.from = 70, .to = kWidth - 30};
  Scale up{.from = 190, .to = 24, .is_logarithmic = is_logarithmic};
  for (Curve& curve : curves) {
    if (is_logarithmic)
      std::erase_if(curve.points, [](const auto& point) { return point.second <= 0; });
    for (const auto& [step, value] : curve.points) {
      across.Cover(step);
      up.Cover(value);
    }
  }
  if (across.least > across.most) return {};
  Svg svg;
  for (const double tick : up.Ticks()) {
    svg.Line({{across.from, up(tick)}, {across.to, up(tick)}}, kGrid);
    svg.Text(
        across.from - 6, up(tick),
        tick >= 1000 && tick < 1e15 ? FormatCount(std::llround(tick)) : absl::StrFormat("%g", tick),
        Svg::kEnd);
  }
  for (const double tick : across.Ticks(/*smallest_step=*/1)) {
    svg.Text(across(tick), up.from + 14, "step " + FormatCount(std::llround(tick)), Svg::kMiddle);
  }
  std::vector<std::pair<std::string, std::string>> legend;
  for (const Curve& curve : curves) {
    if (curve.points.empty()) continue;
    const std::string colour = legend.emplace_back(curve.name, Svg::Colour(legend.size())).second;
    Svg::Points points;
    for (const auto& [step, value] : curve.points) {
      const auto [x, y] = points.emplace_back(across(step), up(value));
      if (curve.points.size() > 50) continue;
      svg.Rectangle({x - 2.5, y - 2.5, 5, 5}, colour,
                    absl::StrFormat("%g at step %.0f", value, step));
    }
    svg.Line(points, colour);
  }
  svg.Legend(across.from, 8, legend);
  return svg.Finish(kWidth, up.from + 24);
}

}  // namespace tessera

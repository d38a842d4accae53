#include "trainer/planner/summary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/format.h"
#include "trainer/report/charts.h"

namespace tessera {
namespace {

using nlohmann::ordered_json;

std::string Percent(double share) { return absl::StrFormat("%.1f%%", 100 * share); }

std::string Rate(const Prediction& prediction) {
  return FormatCount(std::llround(prediction.tokens_per_second));
}

int RanksOf(const Prediction& prediction) {
  return static_cast<int>(prediction.layout.mesh().ranks().size());
}

bool CrossesHosts(const Mesh& mesh, const std::string& axis, const Hardware& hardware) {
  return std::ranges::any_of(mesh.Groups({axis}), [&](const std::vector<int>& ranks) {
    const auto [first, last] = std::ranges::minmax(ranks);
    return first / hardware.devices_per_host() != last / hardware.devices_per_host();
  });
}

Table AxesOf(const Prediction& prediction, const Hardware& hardware) {
  Table table = {{"Axis", "Ranks", "Crosses hosts"}};
  for (const auto& [name, mesh, axis] : WideAxes(prediction.layout)) {
    table.push_back(
        {name, FormatCount(mesh.Size({axis})), CrossesHosts(mesh, axis, hardware) ? "yes" : "no"});
  }
  return table;
}

Table MemoryOf(const Prediction& prediction) {
  Table table = {{"At the peak", "Memory"}};
  for (size_t use = 0; use < Memory::kNames.size(); ++use) {
    table.push_back({Memory::kNames[use], FormatBytes(prediction.memory().bytes[use])});
  }
  if (const int64_t bytes = prediction.memory().on_host; bytes > 0)
    table.push_back({"on the host", FormatBytes(bytes)});
  return table;
}

Table TrafficOf(const Prediction& prediction) {
  Table table = {{"Group", "Ranks", "Hosts", "Calls", "Bytes", "Time", "Exposed"}};
  for (const auto& [group, own] : prediction.traffic) {
    table.push_back({group, FormatCount(own.ranks), FormatCount(own.hosts), FormatCount(own.calls),
                     FormatBytes(own.bytes), FormatSeconds(own.seconds),
                     FormatSeconds(own.exposed_seconds)});
  }
  return table;
}

// The least and the most that a predicted time or rate may turn out to be.
std::pair<double, double> RangeOf(double value, const Hardware& hardware) {
  return {value / (1 + hardware.uncertainty()), value * (1 + hardware.uncertainty())};
}

std::string DescribeRange(const Prediction& prediction, const Hardware& hardware) {
  const auto [least, most] = RangeOf(1, hardware);
  const double rate = prediction.tokens_per_second / RanksOf(prediction);
  return absl::StrCat(
      FormatCount(std::llround(least * rate)), " to ", FormatCount(std::llround(most * rate)),
      " tokens/s a rank",
      prediction.mfu ? absl::StrCat(", MFU ", Percent(least * *prediction.mfu), " to ",
                                    Percent(most * *prediction.mfu))
                     : "",
      hardware.is_gpu() ? ". No run of Tessera on a cluster has confirmed a plan." : "");
}

std::string DescribeBottleneck(const Prediction& prediction) {
  std::string text;
  for (int i = 0; const auto& [name, seconds] : prediction.Breakdown()) {
    absl::StrAppend(&text, std::array{"", ", and then ", ", "}[std::min(i++, 2)], name, " ",
                    Percent(seconds / prediction.step_seconds));
  }
  return text;
}

double RankHours(const Prediction& prediction) {
  return prediction.run_seconds.value() / 3600 * RanksOf(prediction);
}

std::string DescribeRun(const Prediction& prediction, const Hardware& hardware) {
  const std::string saves =
      absl::StrCat("checkpoints of ", FormatBytes(prediction.checkpoint_bytes));
  if (!prediction.run_seconds)
    return saves + ". Give its length in steps or tokens to see its time.";
  const double days = *prediction.run_seconds / (24 * 3600);
  const double hours = RankHours(prediction);
  return absl::StrCat(
      days < 2 ? FormatDuration(*prediction.run_seconds) : absl::StrFormat("%.1f days", days),
      " and ", hours < 10 ? absl::StrFormat("%.2g", hours) : FormatCount(std::llround(hours)),
      hardware.is_gpu() ? " GPU-hours" : " rank-hours", " in its steps, with ", saves);
}

Table TableOf(const Search& search) {
  constexpr size_t kMaxRows = 12;
  Table table = {{"Layout", "Micro-batch", "Recomputation", "Memory", "Step", "Tokens/s", "MFU"}};
  for (const Search::Found* const found : search.Selection(kMaxRows)) {
    const auto& [candidate, prediction] = *found;
    table.push_back({candidate.DescribeMesh(), FormatCount(candidate.micro_batch_size),
                     candidate.DescribeRecomputation(), FormatBytes(prediction.peak_bytes),
                     FormatSeconds(prediction.step_seconds), Rate(prediction),
                     prediction.mfu ? Percent(*prediction.mfu) : ""});
  }
  return table;
}

Facts FactsOf(const Prediction& prediction, const Hardware& hardware) {
  const int64_t hosts = CeilDiv(RanksOf(prediction), hardware.devices_per_host());
  Facts facts = {
      {"Hardware",
       absl::StrCat(FormatCount(hosts), hosts == 1 ? " host of " : " hosts of ", hardware.name())},
      {"Layout", prediction.description},
      {"Model",
       FormatCount(prediction.parameters) + " parameters, computed in " + prediction.precision},
      {"Memory", absl::StrCat(FormatBytes(prediction.peak_bytes), " of ",
                              FormatBytes(prediction.bytes_for_tensors), " a rank: it ",
                              prediction.fits() ? "fits" : "DOES NOT FIT")},
      {"Step",
       absl::StrCat(FormatSeconds(prediction.step_seconds), " in ", prediction.micro_batches,
                    prediction.micro_batches == 1 ? " micro-batch" : " micro-batches", ", with ",
                    FormatSeconds(prediction.exposed_seconds()),
                    " of exposed communication and a bubble of ", Percent(prediction.bubble))},
      {"Rate",
       absl::StrCat(Rate(prediction), " tokens/s, ",
                    FormatCount(std::llround(prediction.tokens_per_second / RanksOf(prediction))),
                    " a rank", prediction.mfu ? ", MFU " + Percent(*prediction.mfu) : "")},
      {"Expect", DescribeRange(prediction, hardware)},
      {"Bottleneck", DescribeBottleneck(prediction)},
      {"Run", DescribeRun(prediction, hardware)},
      {"Shown",
       absl::StrCat("rank ", prediction.rank,
                    prediction.peaks.size() == 1
                        ? ""
                        : absl::StrCat(", in stage ", prediction.stage, " of the pipeline"),
                    ", with a peak of ", FormatBytes(prediction.memory().total()))}};
  if (const auto& launches = prediction.launches) {
    const Launches::Passes passes = launches->AllPasses();
    facts.emplace_back("Launches", absl::StrCat(FormatCount(launches->all), " a step, of which ",
                                                FormatCount(passes.count),
                                                " are neither matmuls nor attention, and move ",
                                                FormatBytes(std::llround(passes.bytes))));
  }
  for (const std::string& sentence : prediction.assumptions) facts.emplace_back("Note", sentence);
  return facts;
}

std::vector<Table> TablesOf(const Prediction& prediction, const Hardware& hardware) {
  std::vector<Table> tables = {AxesOf(prediction, hardware), MemoryOf(prediction),
                               TrafficOf(prediction)};
  std::erase_if(tables, [](const Table& table) { return table.size() == 1; });
  return tables;
}

}  // namespace

std::string Describe(const Prediction& prediction, const Hardware& hardware) {
  std::string text = FormatFacts(FactsOf(prediction, hardware)) + "\n";
  for (const Table& table : TablesOf(prediction, hardware)) {
    absl::StrAppend(&text, "\n", FormatTable(table));
  }
  return text;
}

ordered_json ToJson(const Prediction& prediction, const Hardware& hardware) {
  ordered_json json = {{"hardware", hardware.name()},
                       {"ranks", RanksOf(prediction)},
                       {"layout", prediction.description},
                       {"parameters", prediction.parameters},
                       {"precision", prediction.precision},
                       {"checkpoint_bytes", prediction.checkpoint_bytes},
                       {"host_bytes_per_rank", prediction.memory().on_host},
                       {"fits", prediction.fits()},
                       {"rank", prediction.rank},
                       {"stage", prediction.stage},
                       {"peak_bytes_per_rank", prediction.memory().total()},
                       {"available_bytes", prediction.bytes_for_tensors},
                       {"micro_batches", prediction.micro_batches},
                       {"step_seconds", prediction.step_seconds},
                       {"step_seconds_range", RangeOf(prediction.step_seconds, hardware)},
                       {"exposed_communication_seconds", prediction.exposed_seconds()},
                       {"bubble", prediction.bubble},
                       {"tokens_per_second", prediction.tokens_per_second},
                       {"assumptions", prediction.assumptions},
                       {"axes", ordered_json::object()},
                       {"traffic", ordered_json::object()}};
  if (const auto& launches = prediction.launches) {
    const auto fields = [](const Launches::Passes& passes) -> ordered_json {
      return {{"passes", passes.count}, {"pass_bytes", std::llround(passes.bytes)}};
    };
    json["launches"]["all"] = launches->all;
    json["launches"].update(fields(launches->AllPasses()));
    for (const auto& [name, passes] : launches->by_kernel) {
      json["launches"]["by_kernel"][name] = fields(passes);
    }
  }
  for (const auto& [name, seconds] : prediction.Breakdown()) {
    json.emplace("bottleneck", name);
    json["seconds_in"][name] = seconds;
  }
  if (prediction.run_seconds) {
    json["run_seconds"] = *prediction.run_seconds;
    json["rank_hours"] = RankHours(prediction);
  }
  if (prediction.mfu) json["mfu"] = *prediction.mfu;
  for (const auto& [name, mesh, axis] : WideAxes(prediction.layout)) {
    json["axes"][name] = {{"ranks", mesh.Size({axis})},
                          {"crosses_hosts", CrossesHosts(mesh, axis, hardware)}};
  }
  for (const auto& [group, own] : prediction.traffic) {
    json["traffic"][group] = {{"ranks", own.ranks},     {"hosts", own.hosts},
                              {"calls", own.calls},     {"bytes", own.bytes},
                              {"seconds", own.seconds}, {"exposed_seconds", own.exposed_seconds}};
  }
  for (size_t use = 0; use < Memory::kNames.size(); ++use) {
    json["memory"][Memory::kNames[use]] = prediction.memory().bytes[use];
  }
  return json;
}

Trace TraceOf(const Prediction& prediction) {
  Trace trace;
  for (const auto& [rank, intervals] : prediction.intervals) trace.Add(rank, intervals);
  return trace;
}

Page PageOf(const Prediction& prediction, const Hardware& hardware, const Search* search) {
  Page page("A plan for " + prediction.description);
  page.AddFacts(FactsOf(prediction, hardware));
  if (search != nullptr) page.AddTable("The fastest of each kind of layout", TableOf(*search));
  std::vector<int> hosts(RanksOf(prediction));
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    hosts[rank] = rank / hardware.devices_per_host();
  }
  page.AddFigure("The mesh", DrawMesh(prediction.layout, hosts));
  std::vector<Bar> bars;
  bars.reserve(prediction.peaks.size());
  for (const Memory& peak : prediction.peaks) {
    bars.push_back({prediction.peaks.size() == 1 ? "A rank" : absl::StrCat("Stage ", bars.size()),
                    {peak.bytes.begin(), peak.bytes.end()}});
  }
  page.AddFigure("Memory at the peak", DrawBars({Memory::kNames.begin(), Memory::kNames.end()},
                                                bars, prediction.bytes_for_tensors));
  page.AddFigure("A step", DrawTimeline(TraceOf(prediction)));
  if (!prediction.traffic.empty()) {
    page.AddTable(absl::StrCat("Traffic of rank ", prediction.rank), TrafficOf(prediction));
  }
  return page;
}

std::string Describe(const Search& search, const Hardware& hardware) {
  constexpr size_t kMaxExamples = 2;
  std::string text = search.found.empty()
                         ? absl::StrCat("Nothing is left for hosts of ", hardware.name(), ".\n")
                         : absl::StrCat("The fastest of each kind, of the ", search.found.size(),
                                        " that fit on hosts of ", hardware.name(), ":\n\n",
                                        FormatTable(TableOf(search)), "\nFor the first, expect ",
                                        DescribeRange(search.found[0].prediction, hardware), "\n");
  if (!search.dropped.empty()) text += "\nDropped:\n";
  for (const auto& [reason, names] : search.dropped) {
    const size_t shown = std::min(kMaxExamples, names.size());
    absl::StrAppend(
        &text, "  ", reason, "\n    ", absl::StrJoin(std::span(names).first(shown), "; "),
        shown < names.size() ? absl::StrCat("; and ", names.size() - shown, " more") : "", "\n");
  }
  if (search.found.empty()) return text;
  for (const std::string& sentence : search.found[0].prediction.assumptions) {
    absl::StrAppend(&text, "\n", sentence, "\n");
  }
  return absl::StrCat(text, "\n# The best, for a further --config or --set:\n",
                      search.found[0].candidate.ToText());
}

ordered_json ToJson(const Search& search, const Hardware& hardware) {
  ordered_json found = ordered_json::array();
  for (const auto& [candidate, prediction] : search.found) {
    found.push_back(ToJson(prediction, hardware));
    found.back()["choice"] = candidate.Describe();
    found.back()["config"] = candidate.ToText();
  }
  return {{"found", found}, {"dropped", search.dropped}};
}

}  // namespace tessera

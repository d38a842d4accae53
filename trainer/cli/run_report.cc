#include "trainer/cli/run_report.h"

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "base/json.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/cli/job_facts.h"
#include "trainer/report/charts.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

constexpr int kMaxShownRanks = 8;
constexpr int64_t kMaxPoints = 2000;

// Reads metrics.jsonl. A long run is thinned to about kMaxPoints lines, plus the validations and
// the last line.
std::vector<Json> ReadMetrics(const std::filesystem::path& file, int64_t steps) {
  std::vector<Json> lines;
  // A link to a device or a pipe may never end.
  if (std::error_code error; !std::filesystem::is_regular_file(file, error)) return lines;
  std::ifstream stream(file);
  const int64_t stride = CeilDiv(std::max<int64_t>(steps, 1), kMaxPoints);
  int64_t number = 0;
  for (std::string line; std::getline(stream, line); ++number) {
    if (number % stride != 0 && stream.peek() != EOF &&
        !absl::StrContains(line, "validation_loss") && !absl::StrContains(line, '/') &&
        !absl::StrContains(line, "generations")) {
      continue;
    }
    absl::StatusOr<Json> json = ParseJsonObject(line, file.string());
    if (json.ok()) lines.push_back(*std::move(json));
  }
  return lines;
}

std::optional<double> NumberIn(const Json& line, const std::string& key) {
  const auto value = line.find(key);
  return value != line.end() && value->is_number() ? std::optional(value->get<double>())
                                                   : std::nullopt;
}

Curve CurveOf(const std::vector<Json>& lines, const std::string& key) {
  Curve curve{key};
  for (const Json& line : lines) {
    const std::optional<double> step = NumberIn(line, "step");
    if (const std::optional<double> value = NumberIn(line, key); value && step) {
      curve.points.emplace_back(*step, *value);
    }
  }
  return curve;
}

// A curve for each metric whose name ends in one of `endings`.
std::vector<Curve> CurvesEndingIn(const std::vector<Json>& lines,
                                  std::initializer_list<std::string_view> endings) {
  std::set<std::string> keys;
  for (const Json& line : lines) {
    for (const auto& [key, value] : line.items()) {
      for (const std::string_view ending : endings) {
        if (key.ends_with(ending)) keys.insert(key);
      }
    }
  }
  std::vector<Curve> curves;
  curves.reserve(keys.size());
  for (const std::string& key : keys) curves.push_back(CurveOf(lines, key));
  return curves;
}

void AddCurves(const std::vector<Json>& lines, Page& page) {
  constexpr bool kLogarithmic = true;
  page.AddFigure("Loss",
                 DrawCurves({CurveOf(lines, "loss"), CurveOf(lines, "validation_loss")},
                            /*is_logarithmic=*/std::ranges::none_of(lines, [](const Json& line) {
                              return NumberIn(line, "loss").value_or(1) <= 0;
                            })));
  page.AddFigure("Validation sets", DrawCurves(CurvesEndingIn(lines, {"/loss"}), kLogarithmic));
  page.AddFigure("Bits per byte",
                 DrawCurves(CurvesEndingIn(lines, {"bits_per_byte"}), kLogarithmic));
  page.AddFigure("Multiple choice", DrawCurves(CurvesEndingIn(lines, {"/acc", "/acc_norm"})));
  page.AddFigure("Learning rate", DrawCurves({CurveOf(lines, "learning_rate")}));
  page.AddFigure("Gradient norm", DrawCurves({CurveOf(lines, "grad_norm")}, kLogarithmic));
}

Figure DrawMemory(const Json& line) {
  const auto bytes = [&](const char* key) {
    return static_cast<int64_t>(NumberIn(line, key).value_or(0));
  };
  const int64_t weights = bytes("parameter_bytes");
  const int64_t optimizer = bytes("optimizer_bytes");
  const auto peak = [&](const char* key) -> std::vector<int64_t> {
    return {weights, 0, optimizer, 0, std::max<int64_t>(0, bytes(key) - weights - optimizer)};
  };
  return DrawBars({"weights", "gradients", "optimizer", "activations", "all else"},
                  {{"After forward", {weights, 0, optimizer, bytes("activation_bytes")}},
                   {"Before the update", {weights, bytes("gradient_bytes"), optimizer}},
                   {"Peak of tensors", peak("peak_tensor_bytes")}});
}

// For each prompt, what the model made of it at the latest validations.
void AddGenerations(const std::vector<Json>& lines, Page& page) {
  constexpr size_t kMaxShown = 20;
  std::map<std::string, Facts> by_prompt;
  for (const Json& line : lines) {
    for (Json entry : line.value("generations", Json())) {
      if (!entry.is_object() || !entry["prompt"].is_string() || !entry["text"].is_string())
        continue;
      Facts& texts = by_prompt[entry["prompt"]];
      if (texts.size() == kMaxShown) texts.erase(texts.begin());
      texts.emplace_back("Step " + DumpJson(line.value("step", Json())), entry["text"]);
    }
  }
  for (const auto& [prompt, texts] : by_prompt) page.AddFacts(texts, prompt);
}

Facts FactsWithSteps(const Job& job, const World& world) {
  Facts facts = FactsOf(job, world);
  facts.emplace_back(
      "Steps", absl::StrCat(FormatCount(job.steps_done()), " of ", FormatCount(job.last_step())));
  return facts;
}

}  // namespace

absl::Status CheckTracedSteps(const CommandLine& line, const Job& job) {
  for (const Range steps : line.trace.value_or(std::vector<Range>())) {
    if (steps.end - 1 <= job.last_step()) continue;
    return BadInput("--trace names step ", steps.end - 1, ", but the last step is ",
                    job.last_step(), ".");
  }
  return absl::OkStatus();
}

RunReport::RunReport(const Invocation& call, const Job& job)
    : call_(call),
      job_(job),
      first_step_(job.steps_done() + 1),
      usual_step_(std::min(job.steps_done() + 2, job.last_step())) {}

bool RunReport::IsTraced(int64_t step) const {
  const std::optional<std::vector<Range>>& chosen = call_.line.trace;
  if (!chosen || chosen->empty()) return chosen && step == usual_step_;
  return std::ranges::any_of(*chosen,
                             [&](Range steps) { return steps.begin <= step && step < steps.end; });
}

bool RunReport::IsShown(int64_t step) const {
  return step == usual_step_ &&
         call_.world.rank() % CeilDiv(call_.world.size(), kMaxShownRanks) == 0;
}

void RunReport::Add(int64_t step, const std::vector<Interval>& intervals) {
  if (IsShown(step)) shown_.Add(call_.world.rank(), intervals);
  if (!IsTraced(step) || intervals.empty()) return;
  const Interval whole{
      .name = absl::StrCat("step ", step), .begin = intervals.front().begin, .end = WallSeconds()};
  traced_.Add(call_.world.rank(), {whole});
  traced_.Add(call_.world.rank(), intervals);
}

Trace RunReport::Gathered(const Trace& own) const {
  Trace all;
  for (const std::string& packed : GatherTexts(call_.world.Everyone(), own.Pack())) {
    all.AddPacked(packed);
  }
  return all;
}

absl::Status RunReport::Write(const std::filesystem::path& folder) const {
  const Trace shown = Gathered(shown_);
  const Trace traced = call_.line.trace ? Gathered(traced_) : Trace();
  return FromFirstRank(
             call_.world.Everyone(),
             [&]() -> absl::StatusOr<std::string> {
               if (!traced.by_rank().empty()) {
                 TESSERA_RETURN_IF_ERROR(traced.Write(
                     folder / (first_step_ == 1
                                   ? kTrace
                                   : absl::StrCat("trace-from-", first_step_, ".json"))));
               } else if (call_.line.trace) {
                 call_.console.Say("This run took none of the steps of --trace.");
               }
               const std::vector<Json> lines = ReadMetrics(folder / kMetrics, job_.steps_done());
               Page page("A run of " + job_.DescribeLayout());
               page.AddFacts(FactsWithSteps(job_, call_.world));
               AddCurves(lines, page);
               AddGenerations(lines, page);
               page.AddFigure("Throughput", DrawCurves({CurveOf(lines, "tokens_per_second")}));
               page.AddFigure("The mesh", DrawMesh(job_.layout(), call_.world.HostNumbers()));
               if (!lines.empty()) {
                 page.AddFigure("Memory of the largest rank", DrawMemory(lines.back()));
               }
               page.AddFigure(absl::StrCat("Step ", usual_step_), DrawTimeline(shown));
               TESSERA_RETURN_IF_ERROR(page.Write(folder / kReport));
               return "";
             })
      .status();
}

}  // namespace tessera

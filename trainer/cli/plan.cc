#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/json.h"
#include "base/process.h"
#include "parallel/status.h"
#include "trainer/cli/commands.h"
#include "trainer/config/messages.h"
#include "trainer/families/token_data.h"
#include "trainer/planner/calibrate.h"
#include "trainer/planner/summary.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

constexpr double kUsualExpertSpread = 0.3;

absl::StatusOr<Hardware> HardwareFor(const CommandLine& line, const config::Config& config) {
  if (!line.hardware.empty()) return Hardware::Load(line.hardware);
  return Hardware::Load({config.device() == config::Config::CPU ? "cpu" : "h100"});
}

void Print(const CommandLine& line, const auto& result, const Hardware& hardware) {
  absl::PrintF("%s",
               line.json ? DumpJson(ToJson(result, hardware)) + "\n" : Describe(result, hardware));
}

absl::StatusOr<Search> SearchAloud(const CommandLine& line, const MergedConfig& config,
                                   const Registry& registry, const Hardware& hardware,
                                   const PlanRequest& request) {
  if (line.json) return Search::Run(config, registry, hardware, request);
  Console console(/*rank=*/0);
  return Search::Run(config, registry, hardware, request, [&](int tried, const Candidate& next) {
    console.Progress(absl::StrCat("Tried ", tried, ", and now ", next.DescribeMesh()),
                     /*keep=*/false);
  });
}

// The files are named differently from a run's, because --out may be a run's folder.
absl::Status WriteFiles(const CommandLine& line, const Prediction& prediction,
                        const Hardware& hardware, const Search* search) {
  TESSERA_ASSIGN_OR_RETURN(const std::filesystem::path folder,
                           line.out ? *line.out : NewOutFolder());
  TESSERA_RETURN_IF_ERROR(CreateFolder(folder));
  TESSERA_RETURN_IF_ERROR(PageOf(prediction, hardware, search).Write(folder / "plan.html"));
  if (line.trace) TESSERA_RETURN_IF_ERROR(TraceOf(prediction).Write(folder / "plan-trace.json"));
  if (!line.json) {
    // A search prints a config, so there this line must be a textproto comment.
    absl::PrintF("\n%s%s\n", line.search ? "# Its report: " : "Report:     ",
                 Printable(std::filesystem::absolute(folder / "plan.html").string()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Plan(const CommandLine& line, MergedConfig config, const Registry& registry) {
  TESSERA_ASSIGN_OR_RETURN(const Hardware hardware, HardwareFor(line, config.config()));
  World alone;
  TESSERA_ASSIGN_OR_RETURN(const Prepared prepared,
                           Prepared::NewRun(config, registry, alone, Job::Purpose::kTrain,
                                            Machines::Planned(hardware, line.RanksToStart())));
  config = prepared.config;
  if (!line.json && !line.search && !prepared.facts.empty()) {
    absl::PrintF("%s\n", FormatFacts(prepared.facts));
  }
  if (!config.config().data().has_pack() && TrainsOnChats(config.config().data())) {
    TESSERA_RETURN_IF_ERROR(config.MergeText("data { pack: true }", "the chats in data"));
  }
  const PlanRequest request{.ranks = line.RanksToStart(),
                            .as_rank = line.as_rank,
                            .expert_spread = line.expert_spread.value_or(kUsualExpertSpread)};
  if (line.as_rank >= request.ranks) {
    return BadInput("--as_rank is ", line.as_rank.value(), ", but the ranks are 0 to ",
                    request.ranks - 1, ".");
  }
  const bool writes = !line.json || line.out;
  Search search;
  if (line.search) {
    TESSERA_ASSIGN_OR_RETURN(search, SearchAloud(line, config, registry, hardware, request));
    Print(line, search, hardware);
    if (search.found.empty()) return absl::ResourceExhaustedError("The search found no layout.");
    if (!writes) return absl::OkStatus();
    TESSERA_RETURN_IF_ERROR(config.MergeText(search.found[0].candidate.ToText(), "the search"));
  }
  const absl::StatusOr<Prediction> prediction =
      Prediction::Of(config.config(), registry, hardware, request);
  if (!prediction.ok()) return config.Locate(prediction.status());
  if (!line.search) Print(line, *prediction, hardware);
  return writes ? WriteFiles(line, *prediction, hardware, line.search ? &search : nullptr)
                : absl::OkStatus();
}

absl::Status PrintCalibration(const Invocation& call) {
  const config::Hardware hardware = Calibrate(call.world, /*rounds=*/15).hardware;
  if (call.world.rank() == 0) {
    absl::PrintF("# Save this as a file, and name it in plan --hardware=FILE.\n%s",
                 ToText(hardware));
  }
  return absl::OkStatus();
}

}  // namespace tessera

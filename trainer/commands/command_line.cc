#include "trainer/commands/command_line.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "parallel/status.h"
#include "trainer/base/files.h"
#include "trainer/config/hints.h"

namespace tessera {
namespace {

using Command = CommandLine::Command;

constexpr std::array kCommands = {"train", "eval", "verify", "export", "plan", "check"};

constexpr int kMostLocalRanks = 256;
constexpr int kMostHosts = 4096;
constexpr int kMostRestarts = 1000;
constexpr int kMostPlannedRanks = 1 << 20;
constexpr int64_t kMostTracedSteps = 1000;

absl::Status Unknown(std::string_view kind, std::string_view prefix, const std::string& word,
                     const std::vector<std::string>& known) {
  const std::optional<std::string> near = NearMiss(word, known);
  return BadInput("There is no ", kind, " \"", prefix, word, "\". ",
                  near ? absl::StrCat("Did you mean ", prefix, *near, "?") : "See --help.");
}

absl::StatusOr<Command> ParseCommand(const std::string& word) {
  const auto* const known = std::ranges::find(kCommands, word);
  if (known != kCommands.end()) return static_cast<Command>(known - kCommands.begin());
  if (word.ends_with("proto") || word.ends_with("pb")) {
    return BadInput("To use that config, write --config=", word);
  }
  return Unknown("command", "", word, {kCommands.begin(), kCommands.end()});
}

absl::StatusOr<c10::ScalarType> ParseDtype(const std::string& word) {
  const std::string name = absl::AsciiStrToLower(word);
  if (name == "float32" || name == "fp32") return c10::kFloat;
  if (name == "bfloat16" || name == "bf16") return c10::kBFloat16;
  if (name == "float16" || name == "fp16") return c10::kHalf;
  return BadInput("--dtype is ", word, ", but must be float32, bfloat16 or float16.");
}

// Such as "3,10-12".
absl::StatusOr<std::vector<Range>> ParseSteps(const std::string& text) {
  std::vector<Range> all;
  int64_t count = 0;
  for (const std::string_view part : absl::StrSplit(text, ',')) {
    const std::vector<std::string_view> ends = absl::StrSplit(part, absl::MaxSplits('-', 1));
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        first < 1 || last < first) {
      return BadInput("--trace is ", text,
                      ", but must list steps from 1 on, as in --trace=3,10-12.");
    }
    count += all.emplace_back(first, int64_t{last} + 1).size();
  }
  if (count <= kMostTracedSteps) return all;
  return BadInput("--trace names ", count, " steps, but takes ", kMostTracedSteps, " at most.");
}

bool IsSwitch(const std::string& name) {
  return name == "calibrate" || name == "json" || name == "search" || name == "trace";
}

absl::Status CheckFlagsOfPlan(const CommandLine& line) {
  const bool plans = line.command == Command::kPlan;
  for (const auto& [flag, is_given] : {std::pair{"--hardware", !line.hardware.empty()},
                                       {"--as_rank", line.as_rank.has_value()},
                                       {"--json", line.json},
                                       {"--search", line.search}}) {
    if (is_given && !plans) return BadInput(flag, " belongs to the command plan.");
    if (is_given && line.calibrate) return BadInput(flag, " does not go with --calibrate.");
  }
  if (line.calibrate && !plans) return BadInput("--calibrate belongs to the command plan.");
  if (line.calibrate && (line.out || line.trace)) {
    return BadInput("--calibrate only prints, and takes no ", line.out ? "--out." : "--trace.");
  }
  if (line.search && line.as_rank) return BadInput("--as_rank does not go with --search.");
  if (!line.trace) return absl::OkStatus();
  if (!plans && line.command != Command::kTrain) {
    return BadInput("--trace belongs to the commands train and plan.");
  }
  if (plans && !line.trace->empty()) {
    return BadInput("A plan has one step, so its --trace takes no value.");
  }
  if (line.json && !line.out) return BadInput("With --json, --trace needs --out=DIR.");
  return absl::OkStatus();
}

absl::Status CheckFlagsOfLaunch(const CommandLine& line) {
  if (line.max_restarts && (line.command != Command::kTrain || !line.out || !line.ranks)) {
    return BadInput(
        "--max_restarts belongs to the command train, with --out to resume from, and --ranks.");
  }
  if (!line.hosts && !line.host_index && line.port == 0) return absl::OkStatus();
  if (line.command == Command::kPlan && !line.calibrate) {
    return BadInput(
        "For plan, --ranks is those of all hosts. It takes no --hosts, --host_index or "
        "--rendezvous.");
  }
  if (!line.hosts || !line.host_index || line.port == 0 || !line.ranks) {
    return BadInput("Several hosts need all of --hosts, --host_index, --rendezvous and --ranks.");
  }
  if (*line.host_index < *line.hosts) return absl::OkStatus();
  return BadInput("--host_index is ", *line.host_index, ", but must be below --hosts (",
                  *line.hosts, ").");
}

absl::Status SetRendezvous(const std::string& text, CommandLine& line) {
  const size_t colon = text.rfind(':');
  line.first_host =
      absl::StripSuffix(absl::StripPrefix(std::string_view(text).substr(0, colon), "["), "]");
  if (colon != std::string::npos && !line.first_host.empty() &&
      absl::SimpleAtoi(text.substr(colon + 1), &line.port) && line.port > 0 &&
      line.port < 1 << 16) {
    return absl::OkStatus();
  }
  return BadInput("--rendezvous is ", text,
                  ", but must be the first host and a free port there, as in node0:29500.");
}

absl::Status CheckFlagsOfCommand(const CommandLine& line) {
  TESSERA_RETURN_IF_ERROR(CheckFlagsOfLaunch(line));
  TESSERA_RETURN_IF_ERROR(CheckFlagsOfPlan(line));
  const int most =
      line.command == Command::kPlan && !line.calibrate ? kMostPlannedRanks : kMostLocalRanks;
  if (line.ranks && (*line.ranks < 1 || *line.ranks > most)) {
    return BadInput("--ranks is ", *line.ranks, ", but must be a number from 1 to ", most, ".");
  }
  const bool exports = line.command == Command::kExport;
  if (!line.againsts.empty() && line.command != Command::kVerify) {
    return BadInput("--against belongs to the command verify.");
  }
  if ((line.to || line.dtype) && !exports) {
    return BadInput(line.to ? "--to" : "--dtype", " belongs to the command export.");
  }
  if (line.step && !exports && line.command != Command::kEval) {
    return BadInput("--step belongs to the commands eval and export.");
  }
  if ((exports || line.step) && !line.out) {
    return BadInput(exports ? "export" : "--step", " needs --out=DIR, the folder of a run.");
  }
  if (line.command == Command::kCheck && line.out)
    return BadInput("check writes nothing, and takes no --out.");
  if (exports && !line.to) return BadInput("export needs --to=DIR, the folder to write.");
  return absl::OkStatus();
}

absl::Status SetSwitch(const std::string& name, const std::optional<std::string>& value,
                       CommandLine& line) {
  if (name == "trace") {
    TESSERA_ASSIGN_OR_RETURN(line.trace, value ? ParseSteps(*value) : std::vector<Range>());
    return absl::OkStatus();
  }
  if (value) return BadInput("--", name, " takes no value.");
  line.calibrate |= name == "calibrate";
  line.json |= name == "json";
  line.search |= name == "search";
  return absl::OkStatus();
}

absl::Status SetFlag(const std::string& name, const std::optional<std::string>& value,
                     CommandLine& line) {
  const std::vector<std::string> known = {
      "against",    "as_rank", "calibrate", "config",       "dtype",      "hardware",
      "host_index", "hosts",   "json",      "max_restarts", "rendezvous", "out",
      "ranks",      "search",  "set",       "step",         "to",         "trace"};
  if (std::ranges::count(known, name) == 0) return Unknown("flag", "--", name, known);
  if (IsSwitch(name)) return SetSwitch(name, value, line);
  if (!value || (value->empty() && name != "set")) return BadInput("--", name, " needs a value.");
  if (name == "hardware") line.hardware.push_back(*value);
  if (name == "against") line.againsts.push_back(*value);
  if (name == "config") line.configs.push_back(WithHome(*value));
  if (name == "out") line.out = WithHome(*value);
  if (name == "set") line.sets.push_back(*value);
  if (name == "to") line.to = WithHome(*value);
  if (name == "dtype") {
    TESSERA_ASSIGN_OR_RETURN(line.dtype, ParseDtype(*value));
  }
  if (name == "step" && !absl::SimpleAtoi(*value, &line.step.emplace())) {
    return BadInput("--step is ", *value, ", but must be a whole number.");
  }
  if (name == "ranks" && !absl::SimpleAtoi(*value, &line.ranks.emplace())) {
    return BadInput("--ranks is ", *value, ", but must be a number from 1 to ", kMostLocalRanks,
                    ", or for plan to ", kMostPlannedRanks, ".");
  }
  if (name == "rendezvous") return SetRendezvous(*value, line);
  for (const auto& [flag, number, least, most] :
       {std::tuple{"as_rank", &line.as_rank, 0, kMostPlannedRanks - 1},
        {"host_index", &line.host_index, 0, kMostHosts - 1},
        {"hosts", &line.hosts, 1, kMostHosts},
        {"max_restarts", &line.max_restarts, 0, kMostRestarts}}) {
    if (name == flag &&
        (!absl::SimpleAtoi(*value, &number->emplace()) || *number < least || *number > most)) {
      return BadInput("--", name, " is ", *value, ", but must be a number from ", least, " to ",
                      most, ".");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CommandLine> CommandLine::Parse(std::span<const std::string> arguments) {
  const auto asks_for_help = [](const std::string& word) {
    return word == "--help" || word == "-h" || word == "help";
  };
  CommandLine line;
  bool has_command = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (asks_for_help(argument)) return CommandLine{.command = Command::kHelp};
    if (argument == "--version") return CommandLine{.command = Command::kVersion};
    if (!argument.starts_with('-')) {
      if (std::exchange(has_command, true)) {
        return BadInput("\"", argument,
                        "\" is one argument too many. Is a value missing its quotes?");
      }
      TESSERA_ASSIGN_OR_RETURN(line.command, ParseCommand(argument));
      continue;
    }
    const size_t start = argument.starts_with("--") ? 2 : 1;
    const size_t equals = argument.find('=');
    const std::string name = argument.substr(start, equals - start);
    std::optional<std::string> value;
    if (equals != std::string::npos) {
      value = argument.substr(equals + 1);
    } else if (!IsSwitch(name) && i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      value = arguments[++i];
    }
    TESSERA_RETURN_IF_ERROR(SetFlag(name, value, line));
  }
  TESSERA_RETURN_IF_ERROR(CheckFlagsOfCommand(line));
  return line;
}

std::string CommandLine::NameOf(Command command) {
  return kCommands.at(static_cast<size_t>(command));
}

}  // namespace tessera

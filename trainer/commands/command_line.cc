#include "trainer/commands/command_line.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <utility>

#include "parallel/status.h"
#include "trainer/config/hints.h"
#include "trainer/files.h"

namespace tessera {
namespace {

using Command = CommandLine::Command;

constexpr int kMostLocalRanks = 256;
constexpr int kMostPlannedRanks = 1 << 20;
constexpr int64_t kMostTracedSteps = 1000;

absl::Status Unknown(std::string_view kind, std::string_view prefix, const std::string& word,
                     const std::vector<std::string>& known) {
  const std::optional<std::string> near = NearMiss(word, known);
  return BadInput("There is no ", kind, " \"", prefix, word, "\". ",
                  near ? absl::StrCat("Did you mean ", prefix, *near, "?") : "See --help.");
}

absl::StatusOr<Command> ParseCommand(const std::string& word) {
  if (word == "train") return Command::kTrain;
  if (word == "eval") return Command::kEval;
  if (word == "verify") return Command::kVerify;
  if (word == "export") return Command::kExport;
  if (word == "plan") return Command::kPlan;
  if (word.ends_with("proto") || word.ends_with("pb")) {
    return BadInput("To use that config, write --config=", word);
  }
  return Unknown("command", "", word, {"train", "eval", "verify", "export", "plan"});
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
  if (!plans && line.command != Command::kTrain)
    return BadInput("--trace belongs to the commands train and plan.");
  if (plans && !line.trace->empty())
    return BadInput("A plan has one step, so its --trace takes no value.");
  if (line.json && !line.out) return BadInput("With --json, --trace needs --out=DIR.");
  return absl::OkStatus();
}

absl::Status CheckFlagsOfCommand(const CommandLine& line) {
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
  const std::vector<std::string> known = {"against",  "as_rank", "calibrate", "config", "dtype",
                                          "hardware", "json",    "out",       "ranks",  "search",
                                          "set",      "step",    "to",        "trace"};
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
  if (name == "as_rank" &&
      (!absl::SimpleAtoi(*value, &line.as_rank.emplace()) || line.as_rank < 0)) {
    return BadInput("--as_rank is ", *value, ", but must be a number from 0 on.");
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

std::string_view CommandLine::Usage() {
  return R"(Usage: trainer [COMMAND] [--config=FILE]... [--set='TEXTPROTO']... [--ranks=N] [--out=DIR]

Commands:
  train    Trains, and resumes if --out holds a checkpoint. This is the default.
  eval     Prints the validation loss of the checkpoint in --out, or of the initial weights.
  verify   Runs a few steps on the layout and on one rank, and compares each parameter's gradient.
           It works in float64, unless --set names a dtype.
  export   Writes the checkpoint in --out as a Hugging Face folder, or for OpenFold.
  plan     Predicts memory, traffic and time for --ranks, in one process with no GPU and no data.

Flags:
  --config=FILE          A textproto, as configs/config.proto describes. Later ones win.
  --set='TEXTPROTO'      Wins over all files.
  --ranks=N              Starts N processes on this host. Without it, torchrun's environment
                         decides; failing that, it is 1 with a --config and 2 without.
  --out=DIR              For checkpoints, metrics and logs. train defaults to runs/TIME.
  --against='TEXTPROTO'  For verify: compares with this change to the config, on the same ranks.
  --step=N               For eval and export: the checkpoint of this step, and not the newest.
  --to=DIR               For export: a new or empty folder.
  --dtype=T              For export: float32 (the default), bfloat16 or float16.
  --trace[=STEPS]        For train and plan: writes a Chrome trace of steps such as 3,10-12.
  --hardware=NAME        For plan: h100 (the default), a100, cpu or a file. Later ones win.
  --as_rank=R            For plan: shows this rank, and not the one that needs the most memory.
  --json                 For plan: prints JSON.
  --search               For plan: ranks the layouts that fit, and prints the best as a config.
  --calibrate            For plan: measures this machine, and prints a file for --hardware.

Examples:
  trainer --set='data { files: "corpus/*.txt" } steps: 1000'
  trainer --config=configs/hsdp_tp.textproto --ranks=8
  trainer verify --config=configs/tp.textproto --ranks=2
  trainer plan --config=configs/llama3_70b.textproto --ranks=512 --search
  trainer export --out=runs/first --to=my-model --dtype=bfloat16

The exit status is 0; 2 for a bad config or input; 75 if SIGTERM, SIGUSR1 or max_seconds stopped a
run that can be resumed; and 1 for any other failure.
)";
}

}  // namespace tessera

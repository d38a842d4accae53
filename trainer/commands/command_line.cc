#include "trainer/commands/command_line.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <algorithm>
#include <utility>

#include "parallel/status.h"
#include "trainer/config/hints.h"
#include "trainer/files.h"

namespace tessera {
namespace {

using Command = CommandLine::Command;

constexpr int kMostLocalRanks = 256;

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
  if (word.ends_with("proto") || word.ends_with("pb")) {
    return BadInput("To use that config, write --config=", word);
  }
  return Unknown("command", "", word, {"train", "eval", "verify", "export"});
}

absl::StatusOr<c10::ScalarType> ParseDtype(const std::string& word) {
  const std::string name = absl::AsciiStrToLower(word);
  if (name == "float32" || name == "fp32") return c10::kFloat;
  if (name == "bfloat16" || name == "bf16") return c10::kBFloat16;
  if (name == "float16" || name == "fp16") return c10::kHalf;
  return BadInput("--dtype is ", word, ", but must be float32, bfloat16 or float16.");
}

absl::Status CheckFlagsOfCommand(const CommandLine& line) {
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

absl::Status SetFlag(const std::string& name, const std::optional<std::string>& value,
                     CommandLine& line) {
  const std::vector<std::string> known = {"against", "config", "dtype", "out",
                                          "ranks",   "set",    "step",  "to"};
  if (std::ranges::count(known, name) == 0) return Unknown("flag", "--", name, known);
  if (!value || (value->empty() && name != "set")) return BadInput("--", name, " needs a value.");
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
  if (name == "ranks") {
    int ranks = 0;
    if (!absl::SimpleAtoi(*value, &ranks) || ranks < 1 || ranks > kMostLocalRanks) {
      return BadInput("--ranks is ", *value, ", but must be a number from 1 to ", kMostLocalRanks,
                      ".");
    }
    line.ranks = ranks;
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
    std::optional<std::string> value;
    if (equals != std::string::npos) {
      value = argument.substr(equals + 1);
    } else if (i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      value = arguments[++i];
    }
    TESSERA_RETURN_IF_ERROR(SetFlag(argument.substr(start, equals - start), value, line));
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

Examples:
  trainer --set='data { files: "corpus/*.txt" } steps: 1000'
  trainer --config=configs/hsdp_tp.textproto --ranks=8
  trainer verify --config=configs/tp.textproto --ranks=2
  trainer export --out=runs/first --to=my-model --dtype=bfloat16

The exit status is 0; 2 for a bad config or input; 75 if SIGTERM, SIGUSR1 or max_seconds stopped a
run that can be resumed; and 1 for any other failure.
)";
}

}  // namespace tessera

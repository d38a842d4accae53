#include "trainer/cli/command_line.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/config/hints.h"

// In --help, a description's text up to its first space, such as "=FILE", is appended to the flag's
// name.
DEFINE_bool(adapter, false,
            " For export: writes LoRA's adapter as a PEFT folder, and does not merge it.");
DEFINE_string(against, "",
              "='TEXTPROTO' For verify: compares with this change to the config, on the same "
              "ranks.");
DEFINE_int32(as_rank, 0,
             "=R For plan: shows this rank, and not the one that needs the most memory.");
DEFINE_string(
    average_with, "",
    "=LIST For export: averages with these steps of the run, or other runs or\ncheckpoints, "
    "as in 800,900,runs/b.");
DEFINE_bool(best, false, " Like --step: the checkpoint with the lowest validation loss.");
DEFINE_bool(calibrate, false,
            " For plan: measures this machine, and prints a file for --hardware.");
DEFINE_bool(chat, false, " For generate: makes the prompt a user's message in the chat template.");
DEFINE_string(config, "", "=FILE A textproto, as configs/config.proto describes. Later ones win.");
DEFINE_string(dtype, "", "=T For export: float32 (the default), bfloat16 or float16.");
DEFINE_double(
    expert_spread, 0,
    "=X For plan: the standard deviation of the experts' loads over their mean.\nBy default 0.3.");
DEFINE_string(
    hardware, "",
    "=NAME For plan: h100 (the default), h200, b200, a100, cpu or a file.\nLater ones win.");
DEFINE_int32(host_index, 0, "=I Which of the --hosts this one is, from 0.");
DEFINE_int32(hosts, 1, "=N The job has N hosts, each with --ranks. They meet at --rendezvous.");
DEFINE_string(input, "", "=PATH For predict: an alignment, a folder of them, or a manifest.");
DEFINE_bool(json, false, " For plan: prints JSON.");
DEFINE_int32(max_restarts, 0,
             "=N For train: after a failure, restarts the ranks and resumes, up to N times.");
DEFINE_int64(max_tokens, 0, "=N For generate: the most tokens to add; 128 by default.");
DEFINE_string(out, "", "=DIR For checkpoints, metrics and logs. train defaults to runs/TIME.");
DEFINE_string(prompt, "",
              "=TEXT For generate: the text to continue. It may be given several times.");
DEFINE_int32(
    ranks, 1,
    "=N Starts N processes on this host. Without it, torchrun, mpirun or srun\ndecides; "
    "failing that, it is 1 with a --config and 2 without, but\nfine-tuning takes every GPU.");
DEFINE_string(rendezvous, "", "=HOST:PORT The first of the --hosts, and a free port there.");
DEFINE_bool(search, false,
            " For plan: ranks the layouts that fit, and prints the best as a config.");
DEFINE_string(set, "", "='TEXTPROTO' Wins over all files. Later ones win.");
DEFINE_int64(
    step, 0,
    "=N For eval, export, generate and predict: the checkpoint of this step,\nnot the newest.");
DEFINE_double(temperature, 0, "=T For generate: samples if above 0. By default it is greedy.");
DEFINE_string(to, "",
              "=PATH For export: a new or empty folder. For predict: a .cif or .pdb file,\nin "
              "which * stands for a protein's name, or a folder.");
DEFINE_string(trace, "",
              "[=STEPS] For train and plan: writes a Chrome trace of steps such as 3,10-12.");

namespace tessera {
namespace {

using Command = CommandLine::Command;

constexpr std::array kCommands = {"train", "eval",     "verify",   "export", "plan",
                                  "check", "generate", "tokenize", "predict"};

constexpr int kMaxLocalRanks = 256;
constexpr int kMaxHosts = 4096;
constexpr int kMaxRestarts = 1000;
constexpr int kMaxPlannedRanks = 1 << 20;
constexpr int64_t kMaxNewTokens = 1 << 24;
constexpr int64_t kMaxTracedSteps = 1000;

struct Bounds {
  std::string_view flag;
  std::optional<int> CommandLine::* field;
  int min;
  int max;
};

constexpr auto kBounds =
    std::to_array<Bounds>({{"as_rank", &CommandLine::as_rank, 0, kMaxPlannedRanks - 1},
                           {"host_index", &CommandLine::host_index, 0, kMaxHosts - 1},
                           {"hosts", &CommandLine::hosts, 1, kMaxHosts},
                           {"max_restarts", &CommandLine::max_restarts, 0, kMaxRestarts}});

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

// Parses a list of steps, such as "3,10-12".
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
  if (count <= kMaxTracedSteps) return all;
  return BadInput("--trace names ", count, " steps, but takes ", kMaxTracedSteps, " at most.");
}

// The flags defined in this file. gflags also knows glog's and libtorch's, which the trainer does
// not accept.
std::vector<gflags::CommandLineFlagInfo> OwnFlags() {
  std::vector<gflags::CommandLineFlagInfo> flags;
  gflags::GetAllFlags(&flags);
  std::erase_if(flags, [](const auto& flag) { return flag.filename != __FILE__; });
  return flags;
}

absl::StatusOr<gflags::CommandLineFlagInfo> FindFlag(const std::string& name) {
  std::vector<std::string> known;
  for (const gflags::CommandLineFlagInfo& flag : OwnFlags()) {
    if (flag.name == name) return flag;
    known.push_back(flag.name);
  }
  return Unknown("flag", "--", name, known);
}

absl::Status CheckFlagsOfPlan(const CommandLine& line) {
  const bool plans = line.command == Command::kPlan;
  for (const auto& [flag, is_given] : {std::pair{"--hardware", !line.hardware.empty()},
                                       {"--as_rank", line.as_rank.has_value()},
                                       {"--expert_spread", line.expert_spread.has_value()},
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

// The flags that say which checkpoint to read, and where to write.
absl::Status CheckFlagsOfFolders(const CommandLine& line) {
  const bool exports = line.command == Command::kExport;
  const bool predicts = line.command == Command::kPredict;
  const bool infers = predicts || line.command == Command::kGenerate;
  if (line.adapter && !line.average_with.empty()) {
    return BadInput(
        "--adapter does not go with --average_with, as a mean of adapters has a higher rank.");
  }
  if (line.step && line.best) return BadInput("--step does not go with --best.");
  const char* const choice = line.best ? "--best" : "--step";
  if ((line.step || line.best) && !exports && !infers && line.command != Command::kEval) {
    return BadInput(choice, " belongs to the commands eval, export, generate and predict.");
  }
  if ((exports || line.step || line.best) && !line.out) {
    return BadInput(exports ? "export" : choice, " needs --out=DIR, the folder of a run.");
  }
  if (line.command == Command::kCheck && line.out)
    return BadInput("check writes nothing, and takes no --out.");
  if (exports && !line.to) return BadInput("export needs --to=DIR, the folder to write.");
  if (predicts && (!line.input || !line.to)) {
    return BadInput("predict needs --input=ALIGNMENT and --to=FILE.cif.");
  }
  if (line.to && !exports && !predicts)
    return BadInput("--to belongs to the commands export and predict.");
  return absl::OkStatus();
}

absl::Status CheckFlagsOfCommand(const CommandLine& line) {
  TESSERA_RETURN_IF_ERROR(CheckFlagsOfLaunch(line));
  TESSERA_RETURN_IF_ERROR(CheckFlagsOfPlan(line));
  const int most =
      line.command == Command::kPlan && !line.calibrate ? kMaxPlannedRanks : kMaxLocalRanks;
  if (line.ranks && (*line.ranks < 1 || *line.ranks > most)) {
    return BadInput("--ranks is ", *line.ranks, ", but must be a number from 1 to ", most, ".");
  }
  if (!line.againsts.empty() && line.command != Command::kVerify) {
    return BadInput("--against belongs to the command verify.");
  }
  for (const auto& [flag, is_given, command] :
       {std::tuple{"--input", line.input.has_value(), Command::kPredict},
        {"--dtype", line.dtype.has_value(), Command::kExport},
        {"--adapter", line.adapter, Command::kExport},
        {"--average_with", !line.average_with.empty(), Command::kExport},
        {"--prompt", !line.generate.prompts().empty(), Command::kGenerate},
        {"--chat", line.generate.has_chat(), Command::kGenerate},
        {"--max_tokens", line.generate.has_max_tokens(), Command::kGenerate},
        {"--temperature", line.generate.has_temperature(), Command::kGenerate}}) {
    if (!is_given || line.command == command) continue;
    return BadInput(flag, " belongs to the command ", CommandLine::NameOf(command), ".");
  }
  return CheckFlagsOfFolders(line);
}

// Says which values a numeric flag takes.
absl::Status BadNumber(const std::string& name, const std::string& value) {
  const std::string start = absl::StrCat("--", name, " is ", value, ", but must be a ");
  if (name == "step") return BadInput(start, "whole number.");
  if (name == "temperature") return BadInput(start, "number of 0 or more.");
  if (name == "max_tokens") return BadInput(start, "number from 1 to ", kMaxNewTokens, ".");
  if (name == "ranks") {
    return BadInput(start, "number from 1 to ", kMaxLocalRanks, ", or for plan to ",
                    kMaxPlannedRanks, ".");
  }
  if (name == "expert_spread") return BadInput(start, "number from 0 to 100.");
  const Bounds& bounds = *std::ranges::find(kBounds, name, &Bounds::flag);
  return BadInput(start, "number from ", bounds.min, " to ", bounds.max, ".");
}

bool IsInRange(const std::string& name) {
  if (name == "max_tokens") return FLAGS_max_tokens >= 1 && FLAGS_max_tokens <= kMaxNewTokens;
  if (name == "temperature") return std::isfinite(FLAGS_temperature) && FLAGS_temperature >= 0;
  return name != "expert_spread" || (FLAGS_expert_spread >= 0 && FLAGS_expert_spread <= 100);
}

void CopyPlainFlag(const std::string& name, CommandLine& line) {
  line.adapter = FLAGS_adapter;
  line.best = FLAGS_best;
  line.calibrate = FLAGS_calibrate;
  line.json = FLAGS_json;
  line.search = FLAGS_search;
  if (name == "against") line.againsts.push_back(FLAGS_against);
  if (name == "chat") line.generate.set_chat(true);
  if (name == "config") line.configs.push_back(WithHome(FLAGS_config));
  if (name == "expert_spread") line.expert_spread = FLAGS_expert_spread;
  if (name == "hardware") line.hardware.push_back(FLAGS_hardware);
  if (name == "input") line.input = WithHome(FLAGS_input);
  if (name == "max_tokens") line.generate.set_max_tokens(FLAGS_max_tokens);
  if (name == "out") line.out = WithHome(FLAGS_out);
  if (name == "prompt") line.generate.add_prompts(FLAGS_prompt);
  if (name == "ranks") line.ranks = FLAGS_ranks;
  if (name == "set") line.sets.push_back(FLAGS_set);
  if (name == "step") line.step = FLAGS_step;
  if (name == "temperature") line.generate.set_temperature(FLAGS_temperature);
  if (name == "to") line.to = WithHome(FLAGS_to);
}

// For the flags whose text has a syntax of its own.
absl::Status CopyParsedFlag(const std::string& name, bool has_value, CommandLine& line) {
  if (name == "average_with") {
    for (const std::string_view item : absl::StrSplit(FLAGS_average_with, ',')) {
      const std::string stripped(absl::StripAsciiWhitespace(item));
      if (stripped.empty()) return BadInput("--average_with has an empty entry.");
      line.average_with.push_back(WithHome(stripped));
    }
  }
  if (name == "dtype") {
    TESSERA_ASSIGN_OR_RETURN(line.dtype, ParseDtype(FLAGS_dtype));
  }
  if (name == "trace") {
    TESSERA_ASSIGN_OR_RETURN(line.trace,
                             has_value ? ParseSteps(FLAGS_trace) : std::vector<Range>());
  }
  return name == "rendezvous" ? SetRendezvous(FLAGS_rendezvous, line) : absl::OkStatus();
}

// Has gflags parse one flag's value, and copies the result into `line`. Doing so flag by flag keeps
// each value of a repeated flag, and leaves errors and the exit status to the caller:
// gflags::ParseCommandLineFlags would keep the last value, and exit with 1.
absl::Status SetFlag(const gflags::CommandLineFlagInfo& flag,
                     const std::optional<std::string>& value, CommandLine& line) {
  const std::string& name = flag.name;
  const bool is_switch = flag.type == "bool";
  if (is_switch && value) return BadInput("--", name, " takes no value.");
  if (!is_switch && name != "trace" && (!value || (value->empty() && name != "set"))) {
    return BadInput("--", name, " needs a value.");
  }
  const std::string text = value.value_or(is_switch ? "true" : "");
  if (gflags::SetCommandLineOption(name.c_str(), text.c_str()).empty()) {
    return BadNumber(name, text);
  }

  for (const Bounds& bounds : kBounds) {
    if (name != bounds.flag) continue;
    const int number = (line.*bounds.field).emplace(*static_cast<const int32_t*>(flag.flag_ptr));
    if (number < bounds.min || number > bounds.max) return BadNumber(name, text);
  }
  if (!IsInRange(name)) return BadNumber(name, text);
  CopyPlainFlag(name, line);
  return CopyParsedFlag(name, value.has_value(), line);
}

}  // namespace

absl::StatusOr<CommandLine> CommandLine::Parse(std::span<const std::string> arguments) {
  const auto asks_for_help = [](const std::string& word) {
    return word == "--help" || word == "-h" || word == "help";
  };
  const gflags::FlagSaver restore_flags;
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
      if (line.command != Command::kTokenize) continue;
      if (i > 0) return BadInput("tokenize must come before its flags.");
      line.tokenize_flags.assign(arguments.begin() + 1, arguments.end());
      return line;
    }
    const size_t start = argument.starts_with("--") ? 2 : 1;
    const size_t equals = argument.find('=');
    TESSERA_ASSIGN_OR_RETURN(const auto flag, FindFlag(argument.substr(start, equals - start)));
    const bool takes_next = flag.type != "bool" && flag.name != "trace";
    std::optional<std::string> value;
    if (equals != std::string::npos) {
      value = argument.substr(equals + 1);
    } else if (takes_next && i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      value = arguments[++i];
    }
    TESSERA_RETURN_IF_ERROR(SetFlag(flag, value, line));
  }
  TESSERA_RETURN_IF_ERROR(CheckFlagsOfCommand(line));
  return line;
}

std::string CommandLine::DescribeFlags() {
  constexpr int kColumn = 26;
  std::string text;
  for (const gflags::CommandLineFlagInfo& flag : OwnFlags()) {
    const size_t space = flag.description.find(' ');
    absl::StrAppendFormat(&text, "%-*s%s\n", kColumn,
                          "  --" + flag.name + flag.description.substr(0, space),
                          absl::StrReplaceAll(flag.description.substr(space + 1),
                                              {{"\n", "\n" + std::string(kColumn, ' ')}}));
  }
  return text;
}

std::string CommandLine::NameOf(Command command) {
  return kCommands.at(static_cast<size_t>(command));
}

}  // namespace tessera

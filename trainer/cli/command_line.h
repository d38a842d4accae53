// The trainer's command and flags. command_line.cc defines the flags with gflags.
#pragma once

#include <c10/core/ScalarType.h>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>
#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/range.h"

namespace tessera {

struct CommandLine {
  enum class Command : uint8_t {
    kTrain,
    kEval,
    kVerify,
    kExport,
    kPlan,
    kCheck,
    kGenerate,
    kTokenize,
    kPredict,
    kHelp,
    kVersion
  };

  // `arguments` exclude the program's name. A flag is --name=value, --name value or, for a switch,
  // --name.
  static absl::StatusOr<CommandLine> Parse(std::span<const std::string> arguments);
  static std::string Usage();          // The text of --help.
  static std::string DescribeFlags();  // The part of --help that lists the flags.
  static std::string NameOf(Command command);

  // With no config and no --ranks, the trainer runs a demo on two ranks.
  bool is_demo() const {
    return !ranks && configs.empty() && command != Command::kExport && command != Command::kCheck &&
           command != Command::kGenerate && command != Command::kPredict;
  }
  int RanksToStart() const { return ranks.value_or(is_demo() ? 2 : 1); }

  Command command = Command::kTrain;
  std::vector<std::string> configs;
  std::vector<std::string> sets;
  std::vector<std::string> againsts;
  std::optional<int> ranks;
  // For a job on several hosts, each with `ranks` ranks. All four fields are set, or none.
  std::optional<int> hosts;
  std::optional<int> host_index;
  std::string first_host;
  int port = 0;
  std::optional<int> max_restarts;
  std::optional<std::string> out;
  std::optional<int64_t> step;
  bool best = false;
  std::optional<std::string> input;
  std::optional<std::string> to;
  bool adapter = false;
  std::vector<std::string> average_with;  // Steps of the run, or paths.
  std::optional<c10::ScalarType> dtype;
  std::optional<std::vector<Range>> trace;  // The steps to trace. Empty for a bare --trace.

  config::Generate generate;                // The flags of that command.
  std::vector<std::string> tokenize_flags;  // All that follows that command, unparsed.

  // For plan.
  std::vector<std::string> hardware;
  std::optional<int> as_rank;
  std::optional<double> expert_spread;
  bool json = false;
  bool search = false;
  bool calibrate = false;
};

// Such as "0.1.0 with libtorch 2.10.0".
std::string Version();

// Such as "shared memory, Gloo".
std::string BuiltInBackends();

}  // namespace tessera

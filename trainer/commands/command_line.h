// The trainer's arguments. gflags cannot serve here: it keeps only the last of a repeated flag.
#pragma once

#include <absl/status/statusor.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct CommandLine {
  enum class Command : uint8_t { kTrain, kEval, kVerify, kExport, kHelp };

  // `arguments` come without the program's name. A flag is --name=value or --name value.
  static absl::StatusOr<CommandLine> Parse(std::span<const std::string> arguments);
  static std::string_view Usage();

  Command command = Command::kTrain;
  std::vector<std::string> configs;
  std::vector<std::string> sets;
  std::vector<std::string> againsts;
  std::optional<int> ranks;
  std::optional<std::string> out;
  std::optional<int64_t> step;
  std::optional<std::string> to;
  std::optional<c10::ScalarType> dtype;
};

}  // namespace tessera

#include "trainer/cli/request.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "parallel/status.h"
#include "trainer/cli/command_line.h"
#include "trainer/config/messages.h"
#include "trainer/job/settings.h"

namespace tessera {

absl::StatusOr<Request> Request::Load(CommandLine line, Registry registry) {
  Request request{.line = std::move(line), .registry = std::move(registry)};
  for (const std::string& file : request.line.configs) {
    TESSERA_RETURN_IF_ERROR(request.config.MergeFile(file));
  }
  for (const std::string& text : request.line.sets) {
    TESSERA_RETURN_IF_ERROR(request.config.MergeText(text, "--set"));
  }
  const absl::StatusOr<Settings> settings = Settings::From(request.config.config());
  if (!settings.ok()) return request.config.Locate(settings.status());
  request.world = settings->world;
  if (settings->checkpoint.enabled || !request.line.max_restarts) return request;
  return request.config.Locate(
      BadInput("checkpoint.enabled is false, so --max_restarts has nothing to resume from."));
}

std::map<std::string, std::string> Request::Facts() const {
  std::map<std::string, std::string> facts = Flatten(config.config());
  facts.insert({{"the version", Version()},
                {"the command", CommandLine::NameOf(line.command)},
                {"--against", absl::StrJoin(line.againsts, " ")},
                {"--out", line.out ? "given" : "not given"},
                {"--trace", line.trace ? "given" : "not given"}});
  if (line.step) facts["--step"] = absl::StrCat(*line.step);
  if (line.best) facts["--best"] = "given";
  if (line.command == CommandLine::Command::kGenerate) facts["the prompts"] = ToText(line.generate);
  return facts;
}

}  // namespace tessera

#include <unistd.h>

#include <cstdio>
#include <string>

#include "base/format.h"
#include "parallel/status.h"
#include "trainer/cli/commands.h"
#include "trainer/prepare/prompts.h"

namespace tessera {

absl::Status Generate(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const Invocation::Loaded loaded, call.Load(Job::Purpose::kInfer));
  const Prepared& prepared = loaded.prepared;
  config::Generate generate = prepared.config.config().generate();
  // The config's `chat` goes with the config's prompts.
  if (!call.line.generate.prompts().empty()) {
    generate.clear_prompts();
    generate.clear_chat();
  }
  generate.MergeFrom(call.line.generate);
  if (generate.prompts().empty()) return BadInput("generate needs --prompt=TEXT.");
  if (!prepared.initial.stored) {
    return BadInput("generate needs weights. Give --out=DIR, or set model.pretrained.");
  }
  TESSERA_ASSIGN_OR_RETURN(Job job, CreateJob(prepared.config, call.registry, call.world,
                                              prepared.initial, Job::Purpose::kInfer));
  TESSERA_ASSIGN_OR_RETURN(
      const Prompts prompts,
      Prompts::Encode(call.world.Everyone(), generate, prepared.config.config().seed(),
                      job.runner().model(), prepared.initial.side_files));
  TESSERA_ASSIGN_OR_RETURN(const Generations generations, prompts.Continue(job.runner()));
  if (call.world.rank() > 0) return absl::OkStatus();
  for (const auto& [prompt, text] : generations) {
    // A terminal would obey control characters, while a pipe needs the text as it is.
    const std::string line = (isatty(STDOUT_FILENO) != 0 ? PrintableLines(text) : text) + "\n";
    std::fwrite(line.data(), 1, line.size(), stdout);
  }
  std::fflush(stdout);
  return absl::OkStatus();
}

}  // namespace tessera

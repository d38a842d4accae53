// The text of --help.
#include <torch/version.h>

#include "parallel/cuda/runtime.h"
#include "trainer/cli/command_line.h"

namespace tessera {

std::string CommandLine::Usage() {
  return R"(Usage: tessera [COMMAND] [--config=FILE]... [--set='TEXTPROTO']... [--ranks=N] [--out=DIR]

Commands:
  train    Trains, and resumes if --out holds a checkpoint. This is the default.
  eval     Prints the validation loss of the checkpoint in --out, or of the config's weights.
  verify   Compares each parameter's gradient over a few steps: the layout's with one rank's in
           float64, and then that of the run's own dtypes and kernels with float64.
  export   Writes the checkpoint in --out as a folder in the model's own format, such as
           Hugging Face's. LoRA's adapters are merged.
  generate Prints the continuation of --prompt, by the checkpoint in --out or the config's weights.
  predict  Writes the structures that an AlphaFold predicts for --input, as mmCIF or PDB.
  tokenize Turns text and chats into a token file. It has its own flags: see tokenize --help.
  plan     Predicts memory, traffic and time for --ranks, in one process with no GPU.
  check    Holds this machine's kernels, and the collectives among --ranks, to their references,
           and measures their rates.

Flags:
)" + DescribeFlags() +
         R"(  --version               Prints the version, libtorch's, and the backends.

Examples, in which `tools/bazel run //trainer --` can stand for `tessera`:
  tessera --set='data { files: "corpus/*.txt" } steps: 1000'
  tessera --config=configs/hsdp_tp.textproto --ranks=8
  tessera --out=runs/a --set='model { pretrained: "HuggingFaceTB/SmolLM2-135M-Instruct" }
                              data { files: "chats.jsonl" } lora {} epochs: 2'
  tessera generate --out=runs/a --chat --prompt='Who are you?'
  tessera predict --out=runs/fold --input=protein.a3m --to=protein.cif
  tessera verify --config=configs/tp.textproto --ranks=2
  tessera plan --config=configs/llama3_70b.textproto --ranks=512 --search
  tessera export --out=runs/first --to=my-model --dtype=bfloat16

The exit status is 0; 2 for a bad config or input; 75 if a signal or max_seconds stopped a run that
can be resumed; and 1 for any other failure.
)";
}

std::string Version() { return "0.1.0 with libtorch " TORCH_VERSION; }

std::string BuiltInBackends() {
  return cuda::Probe().build_version == 0 ? "shared memory, Gloo" : "shared memory, Gloo, NCCL";
}

}  // namespace tessera

// The text of --help.
#include "trainer/commands/command_line.h"

namespace tessera {

std::string_view CommandLine::Usage() {
  return R"(Usage: tessera [COMMAND] [--config=FILE]... [--set='TEXTPROTO']... [--ranks=N] [--out=DIR]

Commands:
  train    Trains, and resumes if --out holds a checkpoint. This is the default.
  eval     Prints the validation loss of the checkpoint in --out, or of the config's weights.
  verify   Compares each parameter's gradient over a few steps: the layout's with one rank's in
           float64, and then that of the run's own dtypes and kernels with float64.
  export   Writes the checkpoint in --out as a Hugging Face folder, or for OpenFold.
  plan     Predicts memory, traffic and time for --ranks, in one process with no GPU.
  check    Holds this machine's kernels, and the collectives among --ranks, to their references,
           and measures their rates.

Flags:
  --config=FILE          A textproto, as configs/config.proto describes. Later ones win.
  --set='TEXTPROTO'      Wins over all files.
  --ranks=N              Starts N processes on this host. Without it, torchrun, mpirun or srun
                         decides; failing that, it is 1 with a --config and 2 without.
  --hosts=N --host_index=I --rendezvous=HOST:PORT
                         Makes those ranks number I of N hosts, which meet at the first.
  --max_restarts=N       For train: after a failure, starts the ranks again and resumes, up to N times.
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
  --version              Prints the version, libtorch's, and the backends.

Examples, in which `tools/bazel run //trainer --` can stand for `tessera`:
  tessera --set='data { files: "corpus/*.txt" } steps: 1000'
  tessera --config=configs/hsdp_tp.textproto --ranks=8
  tessera verify --config=configs/tp.textproto --ranks=2
  tessera plan --config=configs/llama3_70b.textproto --ranks=512 --search
  tessera export --out=runs/first --to=my-model --dtype=bfloat16

The exit status is 0; 2 for a bad config or input; 75 if a signal or max_seconds stopped a run that
can be resumed; and 1 for any other failure.
)";
}

}  // namespace tessera

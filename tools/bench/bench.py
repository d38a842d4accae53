"""Times Tessera beside PyTorch, by default on 2 ranks of one core each, and prints a table.

Each round runs every cell in Tessera, eager PyTorch and compiled PyTorch in turn. A figure is the
median step of all rounds, and the tuned peer is the faster of the PyTorch runs.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from runs import Cell, Run, run_peer, run_tessera
from storage import report_checkpoints, report_start
from table import heading, row
from trunk import report_evoformer
from workloads import DTYPES, LAYOUTS, WORKLOADS

PEERS = ("eager", "compiled")

Sides = dict[str, list[Run]]  # By "tessera" or the peer's name, a run for each round.


def median_ms(runs: list[Run]) -> float:
    return 1e3 * statistics.median(seconds for run in runs for seconds in run.seconds)


def speed_up(sides: Sides) -> float:
    peers = [median_ms(runs) for name, runs in sides.items() if name != "tessera"]
    return min(peers) / median_ms(sides["tessera"])


def use_cores(count: int) -> None:
    """Confines this process and its children, so that the trainer gives each rank one thread."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) >= count:
        os.sched_setaffinity(0, list(cores.values())[:count])


def describe_machine() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    name = next(line for line in facts.splitlines() if line.startswith("model name"))
    native = "avx512_bf16" in facts or "amx_bf16" in facts
    return f"{name.partition(': ')[2]}, {'with' if native else 'without'} bfloat16 instructions"


def measure(trainer: Path, cells: list[Cell], peers: list[str], rounds: int) -> dict[Cell, Sides]:
    runs: dict[Cell, Sides] = {cell: defaultdict(list) for cell in cells}
    for number in range(1, rounds + 1):
        for cell in cells:
            for name in ("tessera", *peers):
                run = run_tessera(trainer, cell) if name == "tessera" else run_peer(cell, name)
                runs[cell][name].append(run)
                progress = f"Round {number} of {rounds}: {title(cell)}, {name}"
                print(f"{progress}, {median_ms([run]):,.0f} ms", file=sys.stderr, flush=True)
    return runs


def title(cell: Cell) -> str:
    return f"{cell.workload} {cell.layout.upper()}"


def report_speed(runs: dict[Cell, Sides]) -> None:
    names = [f"{name.title()}, ms" for name in next(iter(runs.values()))]
    print(heading("Cell", *names, "Speed-up", "By round"))
    for cell, sides in runs.items():
        times = [f"{median_ms(side):,.0f}" for side in sides.values()]
        rounds = range(len(sides["tessera"]))
        each = [speed_up({name: [side[i]] for name, side in sides.items()}) for i in rounds]
        spread = f"{min(each):.2f} to {max(each):.2f}"
        print(row(title(cell), *times, f"{speed_up(sides):.2f}", spread))
    mean = statistics.geometric_mean(speed_up(sides) for sides in runs.values())
    print(f"\nGeometric mean: {mean:.2f} times the tuned peer.")


def report_throughput(runs: dict[Cell, Sides]) -> None:
    print(heading("Cell", "Side", "Tokens/s", "MFU", "Peak memory a rank, MiB"))
    for cell, sides in runs.items():
        workload = WORKLOADS[cell.workload]
        tokens = workload.global_batch(cell.ranks) * workload.sequence
        ideal = sides["tessera"][0].ideal_seconds
        memory = "peak_device_bytes" if cell.device == "cuda" else "peak_rss_bytes"
        for name, side in sides.items():
            seconds = median_ms(side) / 1e3
            mfu = f"{ideal / seconds:.1%}" if ideal else "unknown"
            peak = max(run.bytes[memory] for run in side) / 2**20
            print(row(title(cell), name, f"{tokens / seconds:,.0f}", mfu, f"{peak:,.0f}"))


def report_memory(trainer: Path, dtype: str) -> None:
    keys = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "peak_rss_bytes")
    print(heading("FSDP ranks", "Parameters, MiB", "Gradients", "Optimizer", "Peak RSS"))
    for ranks in (1, 2, 4):
        run = run_tessera(trainer, Cell("medium", "fsdp", dtype, ranks))
        print(row(ranks, *[f"{run.bytes[key] / 2**20:,.0f}" for key in keys]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("trainer", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "medium"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4, 8), default=2)
    parser.add_argument(
        "--report",
        choices=("speed", "throughput", "memory", "checkpoints", "start", "evoformer"),
        default="speed",
        help="step times; tokens/s, MFU and memory; or, for Tessera alone, FSDP's memory on 1, 2 "
        "and 4 CPU ranks, the cost of saving and loading, or the time to a first step by corpus; "
        "or the speed and memory of an Evoformer block",
    )
    args = parser.parse_args()
    if args.device == "cpu":
        use_cores(args.ranks)
        print(f"{args.dtype} on {describe_machine()}.\n", flush=True)
    if args.report in ("memory", "evoformer") and args.device != "cpu":
        parser.error(f"--report={args.report} runs on the CPU")
    if args.report == "evoformer":
        report_evoformer(args.trainer, args.dtype, args.peers, args.rounds)
        return
    if args.report == "memory":
        report_memory(args.trainer, args.dtype)
        return
    if args.report in ("checkpoints", "start"):
        cell = Cell(args.workloads[-1], "fsdp", args.dtype, args.ranks, args.device)
        (report_start if args.report == "start" else report_checkpoints)(
            args.trainer, cell, args.rounds
        )
        return
    cells = [
        Cell(name, layout, args.dtype, args.ranks, args.device)
        for name in args.workloads
        for layout in args.layouts
    ]
    report = report_speed if args.report == "speed" else report_throughput
    report(measure(args.trainer, cells, args.peers, args.rounds))


if __name__ == "__main__":
    main()

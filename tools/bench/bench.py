"""Times Tessera beside PyTorch, on 2 ranks of one core each, and prints a Markdown table.

Each round runs every cell in Tessera, eager PyTorch and compiled PyTorch in turn. A figure is the
median step of all rounds, and the tuned peer is the faster of the two PyTorch runs.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from runs import Cell, Run, run_peer, run_tessera
from workloads import DTYPES, LAYOUTS, WORKLOADS

PEERS = ("eager", "compiled")


def row(*entries: object) -> str:
    return "| " + " | ".join(map(str, entries)) + " |"


def heading(*titles: str) -> str:
    return row(*titles) + "\n" + row(*["---"] * len(titles))


def median_ms(runs: list[Run]) -> float:
    return 1e3 * statistics.median(seconds for run in runs for seconds in run.seconds)


def speed_up(runs: dict[str, list[Run]]) -> float:
    return min(median_ms(runs[peer]) for peer in PEERS) / median_ms(runs["tessera"])


def use_two_cores() -> None:
    """Confines this process and its children, so that the trainer gives each rank one thread."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) >= 2:
        os.sched_setaffinity(0, list(cores.values())[:2])


def describe_machine() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    name = next(line for line in facts.splitlines() if line.startswith("model name"))
    native = "avx512_bf16" in facts or "amx_bf16" in facts
    return f"{name.partition(': ')[2]}, {'with' if native else 'without'} bfloat16 instructions"


def compare_speed(trainer: Path, cells: list[Cell], rounds: int) -> None:
    runs: dict[Cell, dict[str, list[Run]]] = {cell: defaultdict(list) for cell in cells}
    for number in range(1, rounds + 1):
        for cell in cells:
            print(f"Round {number} of {rounds}: {cell.workload} {cell.layout}", file=sys.stderr)
            runs[cell]["tessera"].append(run_tessera(trainer, cell))
            for peer in PEERS:
                runs[cell][peer].append(run_peer(cell, peer))

    print(heading("Cell", "Tessera, ms", "Eager, ms", "Compiled, ms", "Speed-up", "By round"))
    for cell, sides in runs.items():
        times = [f"{median_ms(side):,.0f}" for side in sides.values()]
        each = [speed_up({name: [side[i]] for name, side in sides.items()}) for i in range(rounds)]
        spread = f"{min(each):.2f} to {max(each):.2f}"
        print(
            row(f"{cell.workload} {cell.layout.upper()}", *times, f"{speed_up(sides):.2f}", spread)
        )
    mean = statistics.geometric_mean(speed_up(sides) for sides in runs.values())
    print(f"\nGeometric mean: {mean:.2f} times the tuned peer.")


def compare_memory(trainer: Path, dtype: str) -> None:
    keys = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "peak_rss_bytes")
    print(heading("FSDP ranks", "Parameters, MiB", "Gradients", "Optimizer", "Peak RSS"))
    for ranks in (1, 2, 4):
        run = run_tessera(trainer, Cell("medium", "fsdp", dtype, ranks))
        print(row(ranks, *[f"{run.bytes[key] / 2**20:,.0f}" for key in keys]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("trainer", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--memory", action="store_true", help="show FSDP's memory a rank instead")
    args = parser.parse_args()
    use_two_cores()
    print(f"{args.dtype} on {describe_machine()}.\n", flush=True)
    if args.memory:
        compare_memory(args.trainer, args.dtype)
        return
    cells = [Cell(name, layout, args.dtype) for name in args.workloads for layout in args.layouts]
    compare_speed(args.trainer, cells, args.rounds)


if __name__ == "__main__":
    main()

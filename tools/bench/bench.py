"""Times Tessera beside PyTorch, by default on 2 ranks of one core each, and prints a table.

Each round runs every cell in Tessera, tuned PyTorch (eager and compiled) and PyTorch as shipped in
turn. A figure is the median step of all rounds, and a speed-up is over the faster tuned run.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from endurance import report_endurance
from folding import report_alphafold
from optimizers import report_muon
from planning import report_plan, report_search
from pretrained import report_hybrid, report_lora
from published import report_cells, report_fit, report_published
from runs import AS_SHIPPED, Cell, Run, run_peer, run_tessera
from storage import report_checkpoints, report_packing, report_start
from table import heading, row
from trunk import report_evoformer
from workloads import DTYPES, LAYOUTS, WORKLOADS

PEERS = ("eager", "compiled")

# Tessera as it would run across hosts. The peer always does.
GLOO = "tessera on Gloo"

Sides = dict[str, list[Run]]  # By "tessera", GLOO or the peer's name, a run for each round.


def median_ms(runs: list[Run]) -> float:
    return 1e3 * statistics.median(seconds for run in runs for seconds in run.seconds)


def speed_up(sides: Sides, ours: str = "tessera") -> float:
    peers = [median_ms(runs) for name, runs in sides.items() if name in PEERS]
    return min(peers) / median_ms(sides[ours])


def describe_speed_up(sides: Sides, ours: str) -> str:
    if ours not in sides:
        return ""
    rounds = range(len(sides[ours]))
    each = [speed_up({name: [side[i]] for name, side in sides.items()}, ours) for i in rounds]
    return f"{speed_up(sides, ours):.2f} ({min(each):.2f} to {max(each):.2f})"


def use_cores(count: int) -> None:
    """Confines this process and its children, so that the trainer gives each rank one thread."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) >= count:
        os.sched_setaffinity(0, list(cores.values())[:count])


def has_bfloat16_instructions() -> bool:
    facts = Path("/proc/cpuinfo").read_text()
    return "avx512_bf16" in facts or "amx_bf16" in facts


def describe_machine() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    name = next(line for line in facts.splitlines() if line.startswith("model name"))
    native = has_bfloat16_instructions()
    return f"{name.partition(': ')[2]}, {'with' if native else 'without'} bfloat16 instructions"


def measure(trainer: Path, cells: list[Cell], peers: list[str], rounds: int) -> dict[Cell, Sides]:
    runs: dict[Cell, Sides] = {cell: defaultdict(list) for cell in cells}
    for number in range(1, rounds + 1):
        for cell in cells:
            on_gloo = cell.layout != "ddp"
            for name in ["tessera", *peers, AS_SHIPPED] + [GLOO] * on_gloo:
                if name in (*PEERS, AS_SHIPPED):
                    run = run_peer(cell, name)
                else:
                    backend = "GLOO" if name == GLOO else "AUTO"
                    run = run_tessera(trainer, cell, f"parallelism {{ backend: {backend} }}")
                runs[cell][name].append(run)
                progress = f"Round {number} of {rounds}: {cell.title}, {name}"
                print(f"{progress}, {median_ms([run]):,.0f} ms", file=sys.stderr, flush=True)
    return runs


def report_speed(runs: dict[Cell, Sides]) -> None:
    names = [name for name in next(iter(runs.values())) if name != GLOO]
    print(heading("Cell", *[f"{name.capitalize()}, ms" for name in names], "Speed-up", "On Gloo"))
    for cell, sides in runs.items():
        times = [f"{median_ms(sides[name]):,.0f}" for name in names]
        ratios = [describe_speed_up(sides, ours) for ours in ("tessera", GLOO)]
        print(row(cell.title, *times, *ratios))
    mean = statistics.geometric_mean(speed_up(sides) for sides in runs.values())
    shipped = statistics.geometric_mean(
        median_ms(sides[AS_SHIPPED]) / median_ms(sides["tessera"]) for sides in runs.values()
    )
    print(
        f"\nGeometric mean: {mean:.2f} times as fast as the faster tuned PyTorch, "
        f"and {shipped:.2f} times as fast as PyTorch as shipped."
    )


def report_memory(trainer: Path, dtype: str) -> None:
    keys = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "peak_rss_bytes")
    print(heading("FSDP ranks", "Parameters, MiB", "Gradients", "Optimizer", "Peak RSS"))
    for ranks in (1, 2, 4):
        run = run_tessera(trainer, Cell("medium", "fsdp", dtype, ranks))
        print(row(ranks, *[f"{run.bytes[key] / 2**20:,.0f}" for key in keys]))
    print("\n" + heading("Cell", "Tessera's peak RSS, MiB", "Eager PyTorch's", "Share"))
    for layout in LAYOUTS:
        cell = Cell("medium", layout, dtype)
        ours, theirs = (
            run.bytes["peak_rss_bytes"] / 2**20
            for run in (run_tessera(trainer, cell), run_peer(cell, AS_SHIPPED))
        )
        print(row(cell.title, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"))


def report_launch(trainer: Path, dtype: str, rounds: int) -> None:
    print(heading("Cell", "Tessera, ms", "Eager, ms", "Share"))
    for layout in LAYOUTS:
        cell = Cell("small", layout, dtype)
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(run_tessera(trainer, cell, "steps: 1").launch_seconds)
            theirs.append(run_peer(cell, AS_SHIPPED).launch_seconds)
        times = [1e3 * statistics.median(side) for side in (ours, theirs)]
        print(row(cell.title, *[f"{ms:,.0f}" for ms in times], f"{times[0] / times[1]:.2f}"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("trainer", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="by default bfloat16 if the processor has instructions for it, and otherwise float32, "
        "as PyTorch would only emulate bfloat16",
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "medium"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4, 8), default=2)
    parser.add_argument(
        "--report",
        choices=(
            "speed",
            "memory",
            "launch",
            "checkpoints",
            "start",
            "packing",
            "evoformer",
            "alphafold",
            "lora",
            "hybrid",
            "plan",
            "search",
            "endurance",
            "muon",
            "cells",
            "published",
            "fit",
        ),
        default="speed",
        help="step times; memory on 1, 2 and 4 ranks and beside the "
        "peer's; the time to the end of a first step; for Tessera alone, the cost of saving and "
        "loading, or the time to a first step by corpus, plain or packed; the speed and memory of "
        "an Evoformer, of AlphaFold, of LoRA on SmolLM2, or of a model with linear attention; "
        "how well `plan` predicts and searches; whether 20,000 steps leak; Muon beside AdamW; "
        "plans of the GPU race's cells; or plans beside published runs,"
        " and the hardware's terms that fit those best",
    )
    args = parser.parse_args()
    use_cores(args.ranks)
    plain = {
        "alphafold": report_alphafold,
        "muon": report_muon,
        "cells": report_cells,
        "published": report_published,
        "fit": report_fit,
    }
    if args.report in plain:
        if args.dtype:
            parser.error(f"--report={args.report} has its own dtypes. Remove --dtype.")
        print(f"On {describe_machine()}.\n", flush=True)
        plain[args.report](args.trainer)
        return
    args.dtype = args.dtype or ("bfloat16" if has_bfloat16_instructions() else "float32")
    print(f"{args.dtype} on {describe_machine()}.\n", flush=True)
    if args.report in ("evoformer", "lora", "hybrid"):
        models = {"evoformer": report_evoformer, "lora": report_lora, "hybrid": report_hybrid}
        models[args.report](args.trainer, args.dtype, args.peers, args.rounds)
        return
    if args.report == "endurance":
        report_endurance(args.trainer, args.dtype, args.ranks)
        return
    if args.report == "memory":
        report_memory(args.trainer, args.dtype)
        return
    if args.report == "launch":
        report_launch(args.trainer, args.dtype, args.rounds)
        return
    if args.report == "plan":
        report_plan(args.trainer, args.dtype, args.ranks, args.rounds)
        return
    if args.report in ("checkpoints", "start", "packing", "search"):
        cell = Cell(args.workloads[-1], "fsdp", args.dtype, args.ranks)
        reports = {
            "checkpoints": report_checkpoints,
            "start": report_start,
            "packing": report_packing,
            "search": report_search,
        }
        reports[args.report](args.trainer, cell, args.rounds)
        return
    cells = [
        Cell(name, layout, args.dtype, args.ranks)
        for name in args.workloads
        for layout in args.layouts
    ]
    report_speed(measure(args.trainer, cells, args.peers, args.rounds))


if __name__ == "__main__":
    main()

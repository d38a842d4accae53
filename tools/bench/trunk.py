"""The Evoformer workload: its speed on one core and on two, beside PyTorch's, and its memory."""

import json
import os
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from peer_tuning import TUNED
from runs import Run, metrics_in, output_of
from table import heading, row
from workloads import TRUNK_RESIDUES, TRUNK_SEQUENCES, TRUNK_STEPS, WARM_UP_STEPS, Trunk


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def run_tessera(
    trainer: Path, dtype: str, degree: int, recompute: bool, steps: int
) -> list[dict[str, Any]]:
    draw = random.Random(1)
    rows = ["".join(draw.choices("ARNDCQEGHILKMFPSTWYV", k=TRUNK_RESIDUES)) for _ in range(256)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "random.a3m").write_text("".join(f">\n{letters}\n" for letters in rows))
        config = f"""{Trunk().config()}
            data {{
              files: "{folder}/random.a3m" sequence_length: {TRUNK_RESIDUES} global_batch_size: 1
              alignments {{ sequences: {TRUNK_SEQUENCES} }}
            }}
            parallelism {{ data {{ param_dtype: {dtype.upper()} }} axial {{ degree: {degree} }} }}
            recompute {{ every: {int(recompute)} }}
            device: CPU checkpoint {{ enabled: false }} steps: {steps}"""
        output_of([str(trainer), f"--ranks={degree}", f"--out={folder}", f"--set={config}"], {})
        return metrics_in(Path(folder))


def measure(trainer: Path, dtype: str, side: str, cores: int, recompute: bool) -> Run:
    """The memory is that of all ranks together."""
    with on_cores(cores):
        if side == "tessera":
            lines = run_tessera(trainer, dtype, cores, recompute, TRUNK_STEPS)
            seconds = [line["step_seconds"] for line in lines]
            peak = cores * lines[-1]["peak_rss_bytes"]
        else:
            peer = [sys.executable, str(Path(__file__).with_name("peer_trunk.py"))]
            output = output_of([*peer, dtype, side, str(cores), str(int(recompute))], TUNED)
            result = json.loads(output.splitlines()[-1])
            seconds, peak = result["seconds"], result["peak_rss_bytes"]
    return Run(seconds[WARM_UP_STEPS:], {"peak_rss_bytes": peak})


def report_evoformer(trainer: Path, dtype: str, peers: list[str], rounds: int) -> None:
    sides = ["tessera", *peers]
    cells = [(recompute, cores) for recompute in (False, True) for cores in (1, 2)]
    seconds: dict[tuple[bool, int, str], list[float]] = defaultdict(list)
    peaks: dict[tuple[bool, int, str], int] = {}
    for number in range(1, rounds + 1):
        print(f"Round {number} of {rounds}", file=sys.stderr, flush=True)
        for recompute, cores in cells:
            for side in sides:
                run = measure(trainer, dtype, side, cores, recompute)
                seconds[recompute, cores, side] += run.seconds
                peaks[recompute, cores, side] = run.bytes["peak_rss_bytes"]
    names = [f"{side.title()}, ms" for side in sides]
    ratio_names = ("Against one core", "Against PyTorch", "Peak RSS, MiB", "Share of PyTorch's")
    print(heading("Recomputation", "Cores", *names, *ratio_names))
    for recompute, cores in cells:
        ours, *theirs = times = [median(seconds[recompute, cores, side]) for side in sides]
        ratios = (median(seconds[recompute, 1, "tessera"]) / ours, min(theirs) / ours)
        figures = [f"{1e3 * time:,.0f}" for time in times] + [f"{ratio:.2f}" for ratio in ratios]
        own, *others = (peaks[recompute, cores, side] for side in sides)
        figures += [f"{own / 2**20:,.0f}", f"{own / min(others):.2f}"]
        print(row("yes" if recompute else "no", cores, *figures))

    print("\n" + heading("Axial degree", "Activations a rank, MiB", "Share", "Peak RSS, MiB"))
    lines = {degree: run_tessera(trainer, dtype, degree, False, 2)[-1] for degree in (1, 2, 4)}
    for degree, line in lines.items():
        saved, peak = line["activation_bytes"], line["peak_rss_bytes"]
        share = saved / lines[1]["activation_bytes"]
        print(row(degree, f"{saved / 2**20:,.0f}", f"{share:.3f}", f"{peak / 2**20:,.0f}"))

"""What checkpoints cost, and how the start of a run depends on its corpus.

The files go to the temporary folder, so TMPDIR chooses the disk that is measured.
"""

import os
import random
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np
from runs import Cell, train_in
from table import heading, row
from workloads import WORKLOADS

# Two saves in the middle of the run, far enough apart for the first to end.
STEPS = 11
SAVING = "checkpoint { enabled: true every_steps: 5 keep_last: 1 }"
FULL = "parallelism { fsdp { state_dict_type: 'full' load_monolith_rank0_only: true } }"
CORPUS_BLOCK = 1 << 24


@dataclass
class Cost:
    """With an entry for each round."""

    peak_bytes: list[int] = field(default_factory=list)
    first_stall: list[float] = field(default_factory=list)
    later_stall: list[float] = field(default_factory=list)


def stalls_in(folder: Path) -> list[float]:
    """Of each save, for the rank that it held up longest."""
    pattern = re.compile(r"held up training for (\S+) s")
    logs = [map(float, pattern.findall(log.read_text())) for log in folder.glob("rank-*.log")]
    return [max(seconds) for seconds in zip(*logs, strict=True)]


def measure_round(trainer: Path, cell: Cell, costs: dict[str, Cost]) -> None:
    def train(name: str, folder: str, *configs: str) -> None:
        run = train_in(Path(folder), trainer, cell, f"steps: {STEPS}", *configs)
        costs[name].peak_bytes.append(run.bytes["peak_rss_bytes"])

    with tempfile.TemporaryDirectory() as folder:
        train("No checkpoint", folder)
    for kind, config in (("sharded", ""), ("full", FULL)):
        for how, background in (("blocking", "false"), ("background", "true")):
            with tempfile.TemporaryDirectory() as folder:
                name = f"Save, {kind}, {how}"
                train(name, folder, SAVING, config, f"checkpoint {{ background: {background} }}")
                first, later, _ = stalls_in(Path(folder))
                costs[name].first_stall.append(first)
                costs[name].later_stall.append(later)
                if how == "background":
                    train(f"Resume, {kind}", folder, config, f"steps: {STEPS + 3}")


def report_checkpoints(trainer: Path, cell: Cell, rounds: int) -> None:
    costs: dict[str, Cost] = defaultdict(Cost)
    for _ in range(rounds):
        measure_round(trainer, cell, costs)
    print(heading("Run", "Peak RSS, MiB", "Added", "First stall, ms", "Later stall, ms"))
    for name, cost in costs.items():
        peak = median(cost.peak_bytes) / 2**20
        added = round(peak - median(costs["No checkpoint"].peak_bytes) / 2**20)
        stalls = [
            f"{1e3 * median(each):,.0f}" if each else ""
            for each in (cost.first_stall, cost.later_stall)
        ]
        print(row(name, f"{peak:,.0f}", f"{added:,}", *stalls))


def write_corpus(path: Path, blocks: int, vocabulary: int) -> None:
    """Of uint16, with no header."""
    block = bytearray(random.Random(1).randbytes(CORPUS_BLOCK))
    block[1::2] = block[1::2].translate(bytes(byte % (vocabulary // 256) for byte in range(256)))
    with path.open("wb") as file:
        for _ in range(blocks):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def forget_pages(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report_start(trainer: Path, cell: Cell, rounds: int) -> None:
    vocabulary = WORKLOADS["medium"].vocab
    tiny = f"""steps: 1 model {{ llama {{
        dim: 8 layers: 1 heads: 1 kv_heads: 1 ffn_dim: 8 vocab_size: {vocabulary} }} }}"""
    seconds: dict[Path, list[float]] = {}
    peaks: dict[Path, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        for blocks in (30, 300):
            corpus = Path(folder, f"{blocks}.bin")
            write_corpus(corpus, blocks, vocabulary)
            seconds[corpus] = []
        for corpus in [*seconds] * 5 * rounds:
            forget_pages(corpus)
            run = train_in(Path(folder), trainer, cell, tiny, f"data {{ files: '{corpus}' }}")
            seconds[corpus].append(run.launch_seconds)
            peaks[corpus] = run.bytes["peak_rss_bytes"]
        print(heading("Tokens", "A run of one step, ms", "Fastest to slowest", "Peak RSS, MiB"))
        for corpus, each in seconds.items():
            spread = f"{1e3 * min(each):,.0f} to {1e3 * max(each):,.0f}"
            print(
                row(
                    f"{corpus.stat().st_size // 2:,}",
                    f"{1e3 * median(each):,.0f}",
                    spread,
                    f"{peaks[corpus] / 2**20:,.0f}",
                )
            )


def write_documents(path: Path, count: int) -> None:
    """Of 3 tokens each, with their starts."""
    tokens = np.lib.format.open_memmap(path, "w+", np.uint8, (3 * count,))
    starts = np.lib.format.open_memmap(
        path.with_suffix(".starts.npy"), "w+", np.int64, (count + 1,)
    )
    for first in range(0, count, 10**7):
        end = min(count, first + 10**7)
        tokens[3 * first : 3 * end] = np.random.default_rng(1).integers(256, size=3 * (end - first))
        starts[first : end + 1] = 3 * np.arange(first, end + 1)
    tokens.flush()
    starts.flush()


def report_packing(trainer: Path, cell: Cell, rounds: int) -> None:
    """It needs 11 GB of disk."""
    tiny = "steps: 1 model { llama { dim: 8 layers: 1 heads: 1 kv_heads: 1 ffn_dim: 8 } }"
    print(heading("Documents", "First run, s", "Later run, s", "Its peak RSS, MiB"))
    for count in (10**5, 10**9):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TESSERA_CACHE"] = folder
            corpus = Path(folder, "corpus.npy")
            write_documents(corpus, count)
            data = f"data {{ files: '{corpus}' pack: true sequence_length: 2048 }}"
            seconds = []
            for _ in range(1 + 3 * rounds):
                for path in Path(folder).glob("**/*"):
                    if path.is_file():
                        forget_pages(path)
                run = train_in(Path(folder), trainer, cell, tiny, data)
                seconds.append(run.launch_seconds)
        times = f"{seconds[0]:.2f}", f"{median(seconds[1:]):.2f}"
        print(row(f"{count:,}", *times, f"{run.bytes['peak_rss_bytes'] / 2**20:,.0f}"), flush=True)

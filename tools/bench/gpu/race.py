"""Times Tessera beside PyTorch on one GPU. With --profile, it says where each side's time goes.

The peers first compile side by side, and then each cell runs alone. The table goes to standard
output, and the profiles to standard error.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import kernel_table
from cells import CELLS, NAMES, WARM_UP, config_of

HERE = Path(__file__).resolve().parent
COMPILING_AT_ONCE = 5  # Each holds a model of one layer on the GPU meanwhile.


@dataclass(frozen=True)
class Result:
    ms: float
    gib: float
    mfu: float = 0


def run_tessera(trainer: Path, name: str, folder: Path, env: dict[str, str]) -> Result:
    config = f"--set={config_of(name, folder)} device: CUDA"
    command = [trainer, "--ranks=1", f"--out={folder}/run", config]
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    print(f"== {name}, tessera\n{done.stdout}", file=sys.stderr, flush=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-1500:])
    lines = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    return Result(
        1e3 * statistics.median(line["step_seconds"] for line in lines[WARM_UP:]),
        lines[-1]["peak_device_bytes"] / 2**30,
        statistics.median(line.get("mfu", 0) for line in lines[WARM_UP:]),
    )


class Peer:
    """A process that has compiled a cell, and waits for its turn."""

    def __init__(self, name: str, mode: str, folder: Path, env: dict[str, str]) -> None:
        self.errors = folder / "errors"
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, str(HERE / "race_peer.py"), name, mode],
                env=env | {"PYTHONPATH": f"{HERE.parent}:{env.get('PYTHONPATH', '')}"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        assert self.process.stdout
        self.process.stdout.readline()

    def run(self) -> Result:
        output = self.process.communicate("\n")[0]
        if self.process.returncode:
            raise RuntimeError(self.errors.read_text()[-1500:])
        return Result(**json.loads(output.splitlines()[-1]))


def attempt(name: str, side: str, folder: Path, run: Callable[[], Result]) -> Result | None:
    try:
        result = run()
    except RuntimeError as error:
        print(f"{name}, {side} FAILED: {error}", flush=True)
        return None
    for log in sorted(folder.glob("kernels.*"), key=lambda log: log.stat().st_size)[-1:]:
        print(f"== {name}, {side}\n{kernel_table.table(log)}", file=sys.stderr, flush=True)
    return result


def has_peer(name: str) -> bool:
    """The whole AlphaFold has no PyTorch form here, and two peers need a further package."""
    package = {"8b-slice-fp8": "torchao", "hybrid": "fla"}.get(name)
    if package and not importlib.util.find_spec(package):
        print(f"{name} runs without its peer, which needs the package {package}.", flush=True)
        return False
    return name in CELLS or name == "evoformer"


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def race(args: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether every run has worked."""
    profiler = kernel_table.build_profiler(scratch) if args.profile else None

    def place(name: str, side: str) -> tuple[Path, dict[str, str]]:
        folder = scratch / f"{name}-{side}"
        folder.mkdir(exist_ok=True)
        logging = {"CUDA_INJECTION64_PATH": str(profiler), "KERNEL_LOG": f"{folder}/kernels"}
        return folder, os.environ | (logging if profiler else {})

    # The Evoformer compiles longest.
    names = [name for name in args.cells if args.peer != "none" and has_peer(name)]
    names.sort(key=lambda name: name != "evoformer")
    with ThreadPoolExecutor(COMPILING_AT_ONCE) as pool:
        started = pool.map(lambda name: Peer(name, args.peer, *place(name, "peer")), names)
        peers = dict(zip(names, started, strict=True))
    if args.wait:
        sys.stdin.read()

    row("Cell", "Tessera, ms", "MFU", "GiB", "PyTorch, ms", "GiB", "Speed", "Memory")
    row(*["---"] * 8)
    has_worked = True
    speeds, memories = [], []
    for name in args.cells:
        folder, env = place(name, "tessera")
        ours = attempt(
            name, "tessera", folder, partial(run_tessera, args.trainer, name, folder, env)
        )
        theirs = (
            attempt(name, "peer", place(name, "peer")[0], peers[name].run)
            if name in peers
            else None
        )
        has_worked &= ours is not None and (theirs is not None or name not in peers)
        cells = [f"{ours.ms:.1f}", f"{ours.mfu:.0%}", f"{ours.gib:.1f}"] if ours else ["-"] * 3
        cells += [f"{theirs.ms:.1f}", f"{theirs.gib:.1f}"] if theirs else ["-"] * 2
        if ours and theirs:
            speeds.append(theirs.ms / ours.ms)
            memories.append(ours.gib / theirs.gib)
        row(name, *cells, *(f"{x[-1]:.2f}" if ours and theirs else "-" for x in (speeds, memories)))
    if speeds:
        means = (f"{statistics.geometric_mean(x):.2f}" for x in (speeds, memories))
        row("Geometric mean", *[""] * 5, *means)
    return has_worked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=lambda text: Path(text).resolve())
    parser.add_argument("--cells", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--peer", choices=("compiled", "graphed", "eager", "none"), default="compiled"
    )
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--wait", action="store_true", help="time nothing until stdin has ended")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if race(parser.parse_args(), Path(scratch)) else 1)


if __name__ == "__main__":
    main()

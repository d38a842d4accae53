"""What `plan` predicts after a calibration, beside what runs then take."""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from runs import Cell, output_of, run_tessera, tessera_config
from table import heading, row
from workloads import LAYOUTS


def calibrate(trainer: Path, cell: Cell) -> str:
    device = "--set=device: CPU"
    return output_of([str(trainer), "plan", "--calibrate", f"--ranks={cell.ranks}", device], {})


def plan(trainer: Path, cell: Cell, hardware: str, *flags: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(hardware)
        file.flush()
        command = [
            str(trainer),
            "plan",
            "--json",
            f"--ranks={cell.ranks}",
            f"--hardware={file.name}",
        ]
        config = f"--set={tessera_config(cell, Path('unread.txt'))}"
        result: dict[str, Any] = json.loads(output_of([*command, config, *flags], {}))
    return result


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report_plan(trainer: Path, dtype: str, ranks: int, rounds: int) -> None:
    """A shared machine drifts, so a run is set against the calibrations before and after it."""
    shapes = [(name, layout) for name in ("small", "medium") for layout in LAYOUTS]
    cells = [Cell(*shape, dtype, ranks) for shape in [*shapes, ("long", "tp"), ("wide", "fsdp")]]
    times: dict[Cell, list[tuple[float, float]]] = defaultdict(list)
    peaks: dict[Cell, float] = {}
    hardware = calibrate(trainer, cells[0])
    for number in range(1, rounds + 1):
        for cell in cells:
            predicted = plan(trainer, cell, hardware)
            run = run_tessera(trainer, cell)
            hardware = calibrate(trainer, cell)
            seconds = (
                predicted["step_seconds"] + plan(trainer, cell, hardware)["step_seconds"]
            ) / 2
            times[cell].append((seconds, median(run.seconds)))
            peaks[cell] = predicted["peak_bytes_per_rank"] / run.bytes["peak_tensor_bytes"]
            print(
                f"Round {number} of {rounds}: {cell.title}, {times[cell][-1]}",
                file=sys.stderr,
                flush=True,
            )
    print(
        heading(
            "Cell",
            "Predicted, ms",
            "Measured, ms",
            "Time, predicted over measured",
            "Peak of tensors, the same",
        )
    )
    for cell, pairs in times.items():
        sides = [f"{1e3 * median(side):,.0f}" for side in zip(*pairs, strict=True)]
        print(
            row(
                cell.title,
                *sides,
                spread([ours / real for ours, real in pairs]),
                f"{peaks[cell]:.3f}",
            )
        )


def report_search(trainer: Path, cell: Cell, rounds: int) -> None:
    """Runs the search's fastest choice for each layout, in turns."""
    choices: dict[str, dict[str, Any]] = {}
    for found in plan(trainer, cell, calibrate(trainer, cell), "--search")["found"]:
        choices.setdefault(found["layout"], found)
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for layout, found in choices.items():
            seconds[layout] += run_tessera(trainer, cell, found["config"]).seconds
    best = min(map(median, seconds.values()))
    print(heading(f"Choices for {cell.workload}", "Predicted, ms", "Measured, ms", "Over the best"))
    for layout, found in choices.items():
        times = (found["step_seconds"], median(seconds[layout]))
        print(
            row(
                found["choice"], *[f"{1e3 * time:,.0f}" for time in times], f"{times[1] / best:.2f}"
            )
        )

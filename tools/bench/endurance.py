"""Whether a long run's memory, open files and step time stay flat."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from runs import metrics_in
from table import heading, row

STEPS = 20_000
PARTS = 10
CONFIG = f"""
    model {{ llama {{ dim: 64 layers: 2 dropout: 0.1 }} }}
    data {{ sequence_length: 32 global_batch_size: 4
      files: "text.txt" validation_files: "held.txt" }}
    checkpoint {{ every_steps: 50 keep_last: 2 }}
    validate_every_steps: 100
    device: CPU
    steps: {STEPS}"""


def newest_step(metrics: Path) -> int:
    with metrics.open("rb") as file:
        file.seek(max(0, metrics.stat().st_size - 4096))
        return int(json.loads(file.read().split(b"\n")[-2])["step"])


def usage_of(launcher: int) -> tuple[float, int, int]:
    """The MiB, descriptors and threads of the launcher and its ranks together."""
    ranks = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    folders = [Path("/proc", str(process)) for process in (launcher, *ranks)]
    pages = sum(int((folder / "statm").read_text().split()[1]) for folder in folders)
    files, threads = (
        sum(len(os.listdir(folder / name)) for folder in folders) for name in ("fd", "task")
    )
    return pages * os.sysconf("SC_PAGESIZE") / 2**20, files, threads


def report_endurance(trainer: Path, dtype: str, ranks: int) -> None:
    samples: dict[int, list[tuple[float, int, int]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_bytes(bytes(range(256)) * 1000)
        Path(folder, "held.txt").write_bytes(bytes(range(256)))
        metrics = Path(folder, "out", "metrics.jsonl")
        config = f"{CONFIG} parallelism {{ data {{ param_dtype: {dtype.upper()} }} }}"
        command = [str(trainer.resolve()), f"--ranks={ranks}", "--out=out", f"--set={config}"]
        environment = os.environ | {"BUILD_WORKING_DIRECTORY": folder}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                time.sleep(0.5)
                try:
                    samples[newest_step(metrics) * PARTS // STEPS].append(usage_of(job.pid))
                except (OSError, IndexError):
                    continue  # It has not begun, or has just ended.
        if job.returncode != 0:
            sys.exit("The run failed.")
        seconds = [step["step_seconds"] for step in metrics_in(metrics.parent)]
    print(heading("Steps up to", "RSS, MiB", "Descriptors", "Threads", "Step, ms"))
    length = STEPS // PARTS
    usages = [list(map(median, zip(*samples[part], strict=True))) for part in range(PARTS)]
    for part in range(PARTS):
        usage = [f"{figure:.0f}" for figure in usages[part]]
        step = median(seconds[part * length : (part + 1) * length])
        print(row(f"{(part + 1) * length:,}", *usage, f"{1e3 * step:.2f}"))
    # The first part warms up. Step time is left to the reader, as it follows the machine's load.
    warm_mib, *warm_counts = usages[1]
    in_a_save = 2 * ranks
    limits = [1.02 * warm_mib, *(count + in_a_save for count in warm_counts)]
    if any(last > limit for last, limit in zip(usages[-1], limits, strict=True)):
        sys.exit("Memory, descriptors or threads have grown.")

"""Runs Tessera's programs as `bazel run` does, for the current folder."""

import json
import subprocess
from pathlib import Path

RUNFILES = Path.cwd()


def run(program, arguments, status):
    result = subprocess.run(
        [RUNFILES / program, *arguments], cwd=RUNFILES, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout if status == 0 else result.stderr


def trainer(*arguments, status=0):
    """Its output, or its message if it is to fail."""
    return run("trainer/trainer", arguments, status)


def tokenize(*arguments, status=0):
    return run("tools/tokenize", arguments, status)


def train(out, *configs, ranks=1, status=0):
    return trainer(
        f"--out={out}",
        f"--ranks={ranks}",
        *[f"--set={config}" for config in configs],
        status=status,
    )


def column(out, key):
    lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def losses(*configs):
    """Of a new run."""
    out = f"run-{len(list(Path().glob('run-*')))}"
    train(out, *configs)
    return column(out, "loss")

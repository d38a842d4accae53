"""Runs the commands of docs/fine_tuning.md as they are written."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from programs import column


@pytest.mark.usefixtures("smollm2")
def test_the_page_runs():
    repo = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    blocks = re.findall(
        r"^```sh\n(.*?)^```", (repo / "docs/fine_tuning.md").read_text(), re.M | re.S
    )
    (repo / "runs").mkdir(exist_ok=True)
    # Bazel starts only inside the repo. This folder looks like its root, but has no data or runs.
    with tempfile.TemporaryDirectory(dir=repo / "runs") as folder:
        for name in ("tools", "configs", "docs", "README.md"):
            Path(folder, name).symlink_to(repo / name)
        result = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", "".join(blocks)],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        print(result.stdout, result.stderr)
        assert result.returncode == 0
        assert "status 75" in result.stdout
        assert "resumed from runs/smollm/checkpoints/" in result.stdout
        assert column(Path(folder, "runs/smollm"), "step") == list(range(1, 9))
        before = float(re.findall(r"^validation loss (\S+)", result.stdout, re.M)[0])
        assert column(Path(folder, "runs/smollm"), "validation_loss")[-1] < before
        chat_losses = column(Path(folder, "runs/chat"), "loss")
        assert chat_losses[-1] < chat_losses[0]

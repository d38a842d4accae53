"""Runs the commands of the manual, and those at the heads of the shipped configs.

A block that is marked `sh` runs as it is written, and again with the package's trainer. One marked
`bash` needs what a test lacks, such as a GPU, or is a check of its own.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from programs import column

REPO = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
FROM_REPO = "tools/bazel run //trainer --"
FROM_PACKAGE = "tessera/bin/tessera"
soak = pytest.mark.skipif(not os.environ.get("TESSERA_SOAK"), reason="It needs TESSERA_SOAK=1.")


def blocks_of(page):
    return re.findall(r"^```sh\n(.*?)^```", (REPO / page).read_text(), re.M | re.S)


def run(script, folder, trainer=FROM_REPO):
    script = f'tessera() {{ {FROM_REPO} "$@"; }}\n{script}'.replace(FROM_REPO, trainer)
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"BUILD_WORKING_DIRECTORY": str(folder)},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    return result.stdout


@pytest.fixture
def root():
    """Bazel starts only inside the repo. This folder is like its root, with no data or runs."""
    (REPO / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=REPO / "runs") as folder:
        for name in ("tools", "configs", "docs", "README.md"):
            Path(folder, name).symlink_to(REPO / name)
        yield Path(folder)


@pytest.fixture(params=["repo", pytest.param("package", marks=soak)])
def trainer(request, root):
    if request.param == "repo":
        return FROM_REPO
    run("tools/bazel build //tools:package", root)
    shutil.unpack_archive(REPO / "bazel-bin/tools/tessera.tar.gz", root, filter="tar")
    return FROM_PACKAGE


@pytest.mark.usefixtures("smollm2")
def test_the_fine_tuning_page(root, trainer):
    said = run("".join(blocks_of("docs/fine_tuning.md")), root, trainer)
    assert "\nPip, a harbour pilot.\n" in said
    assert (root / "tuned/model.safetensors").exists()


@soak
@pytest.mark.usefixtures("smollm2")
def test_the_other_pages(root, trainer):
    for folder in ("corpus", "alignments"):
        (root / folder).mkdir()
    shutil.copy(REPO / "LICENSE", root / "corpus/text.txt")
    (root / "alignments/one.a3m").write_text(">query\nMKTAYIAKQR\n>other\nMKSAY-AKhQR\n")
    (root / "chats.jsonl").write_text('{"prompt": "Who are you?", "completion": " Pip."}\n')

    pages = sorted(set(REPO.glob("docs/*.md")) - {REPO / "docs/fine_tuning.md"})
    for page in [REPO / "README.md", *pages]:
        run("".join(blocks_of(page)), root, trainer)
    assert column(root / "runs/first", "step")[-1] == 1000
    assert (root / "tuned/model.safetensors").exists()


@soak
@pytest.mark.parametrize("config", sorted(path.name for path in REPO.glob("configs/*.textproto")))
def test_a_shipped_config(config, root, request):
    if config == "fine_tune.textproto":
        request.getfixturevalue("smollm2")
    # The size of Tiny Shakespeare, for the config that cuts it.
    (root / "input.txt").write_bytes(((REPO / "LICENSE").read_bytes() * 100)[:1_115_394])
    commands = re.findall(r"^#   (\w.*)", (REPO / "configs" / config).read_text(), re.M)
    assert f"--config=configs/{config}" in commands[-1]
    said = run("\n".join(commands) + " --set='steps: 3'", root)
    assert re.search(r"^Memory: .* fits" if " plan " in commands[-1] else r"step 3/3", said, re.M)

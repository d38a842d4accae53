"""Runs a workload once, in Tessera or in the peer."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from peer_tuning import TUNED
from workloads import WARM_UP_STEPS, WORKLOADS, zipf_tokens

AS_SHIPPED = "as shipped"  # Eager PyTorch without tuning, which is slower and smaller.


@dataclass(frozen=True)
class Cell:
    workload: str
    layout: str
    dtype: str
    ranks: int = 2

    @property
    def title(self) -> str:
        return f"{self.workload} {self.layout.upper()}"


@dataclass(frozen=True)
class Run:
    seconds: list[float]  # Of each step after the warm-up.
    bytes: dict[str, int]  # Of the largest rank, by the names in metrics.jsonl.
    launch_seconds: float = 0  # Until Tessera exits, or until the peer's first step ends.


def output_of(command: list[str], environment: dict[str, str]) -> str:
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def tessera_config(cell: Cell, tokens: Path) -> str:
    sizes = WORKLOADS[cell.workload]
    return f"""
        model {{ llama {{
          dim: {sizes.dim} layers: {sizes.layers} heads: {sizes.heads} kv_heads: {sizes.kv_heads}
          ffn_dim: {sizes.ffn} vocab_size: {sizes.vocab}
        }} }}
        data {{
          files: "{tokens}" sequence_length: {sizes.sequence}
          global_batch_size: {sizes.batch}
        }}
        parallelism {{
          data {{
            name: {"DDP" if cell.layout == "ddp" else "FSDP"} param_dtype: {cell.dtype.upper()}
          }}
          tensor {{ degree: {cell.ranks if cell.layout == "tp" else 1} }}
        }}
        device: CPU
        checkpoint {{ enabled: false }}
        steps: {sizes.steps}"""


def metrics_in(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def train_in(folder: Path, trainer: Path, cell: Cell, *configs: str) -> Run:
    """Starts or resumes a run. The configs merge over the cell's."""
    tokens = folder / "tokens.npy"
    np.save(tokens, zipf_tokens(WORKLOADS[cell.workload].vocab, 1 << 19))
    flags = [f"--set={config}" for config in (tessera_config(cell, tokens), *configs)]
    start = time.perf_counter()
    output_of([str(trainer), f"--ranks={cell.ranks}", f"--out={folder}", *flags], {})
    seconds = time.perf_counter() - start
    lines = metrics_in(folder)
    return Run(
        [line["step_seconds"] for line in lines[WARM_UP_STEPS:]],
        {key: value for key, value in lines[-1].items() if key.endswith("_bytes")},
        launch_seconds=seconds,
    )


def run_tessera(trainer: Path, cell: Cell, *configs: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        return train_in(Path(folder), trainer, cell, *configs)


def peer_settings(side: str) -> tuple[str, dict[str, str]]:
    """The peer's mode and its environment."""
    return ("eager", {}) if side == AS_SHIPPED else (side, TUNED)


def run_peer(cell: Cell, side: str) -> Run:
    mode, environment = peer_settings(side)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={cell.ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    peer = [
        str(Path(__file__).with_name("peer.py")),
        cell.workload,
        cell.layout,
        cell.dtype,
        mode,
    ]
    start = time.time()
    output = output_of(torchrun + loopback + peer, environment | {"GLOO_SOCKET_IFNAME": "lo"})
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return Run(
        result["seconds"][WARM_UP_STEPS:],
        result["bytes"],
        launch_seconds=result["first_step_end"] - start,
    )

"""A hybrid model with linear attention beside transformers, each as one process on the same cores.
It has one period of Qwen3.5's layers, with random weights."""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import transformers
from runs import TUNED_MALLOC, metrics_in, output_of
from table import heading, row
from workloads import HYBRID, HYBRID_LENGTH, HYBRID_STEPS, WARM_UP_STEPS


def run_side(trainer: Path, side: str, folder: Path, dtype: str) -> dict[str, Any]:
    model, tokens = folder / "model", folder / "tokens.npy"
    if side != "tessera":
        peer = [sys.executable, str(Path(__file__).with_name("peer_hybrid.py"))]
        output = output_of([*peer, str(model), str(tokens), dtype, side], TUNED_MALLOC)
        return dict(json.loads(output.splitlines()[-1]))
    config = f"""model {{ pretrained: "{model}" }} steps: {HYBRID_STEPS}
        data {{
          files: "{tokens}" sequence_length: {HYBRID_LENGTH} shuffle: false
          global_batch_size: 1 micro_batch_size: 1
        }}
        optimizer {{ learning_rate: 1e-4 }}
        parallelism {{ data {{ param_dtype: {dtype.upper()} }} }}
        device: CPU checkpoint {{ enabled: false }}"""
    with tempfile.TemporaryDirectory() as out:
        output_of([str(trainer), "--ranks=1", f"--out={out}", f"--set={config}"], {})
        lines = metrics_in(Path(out))
    return {
        "seconds": [line["step_seconds"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "peak_rss_bytes": lines[-1]["peak_rss_bytes"],
    }


def report_hybrid(trainer: Path, dtype: str, peers: list[str], rounds: int) -> None:
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, "model"))
        count = HYBRID_STEPS * HYBRID_LENGTH + 1
        ids = np.random.default_rng(1).integers(config.vocab_size, size=count, dtype=np.uint16)
        np.save(Path(folder, "tokens.npy"), ids)
        for number in range(1, rounds + 1):
            print(f"Round {number} of {rounds}", file=sys.stderr, flush=True)
            for side in ["tessera", *peers]:
                runs[side].append(run_side(trainer, side, Path(folder), dtype))
    times = {
        side: median(seconds for run in own for seconds in run["seconds"][WARM_UP_STEPS:])
        for side, own in runs.items()
    }
    print(heading("Side", "First loss", "Step, ms", "Peak RSS, MiB"))
    for side, own in runs.items():
        peak = max(run["peak_rss_bytes"] for run in own)
        figures = (f"{1e3 * times[side]:,.0f}", f"{peak / 2**20:,.0f}")
        print(row(side.capitalize(), f"{own[0]['losses'][0]:.4f}", *figures))
    ours = times.pop("tessera")
    print(f"\n{min(times.values()) / ours:.2f} times as fast as the fastest peer.")

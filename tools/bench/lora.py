"""LoRA on SmolLM2-135M beside transformers with PEFT, each as one process on the same cores."""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import huggingface_hub
import numpy as np
from runs import TUNED_MALLOC, metrics_in, output_of
from table import heading, row
from workloads import LORA_BATCH, LORA_LENGTH, LORA_STEPS, WARM_UP_STEPS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
# glibc's default gives memory back sooner, and so is slower and smaller.
UNTUNED = "eager, default malloc"


def save_tokens(path: Path) -> None:
    """Every token is a target, so Tessera saves nothing on unlabelled ones."""
    odds = 1 / np.arange(1, VOCABULARY + 1)
    count = LORA_STEPS * LORA_BATCH * LORA_LENGTH + 1
    ids = np.random.default_rng(1).choice(VOCABULARY, count, p=odds / odds.sum())
    np.save(path, ids.astype(np.uint16))


def run_side(trainer: Path, side: str, model: str, tokens: Path, dtype: str) -> dict[str, Any]:
    if side != "tessera":
        peer = [sys.executable, str(Path(__file__).with_name("peer_lora.py")), model, str(tokens)]
        malloc = {} if side == UNTUNED else TUNED_MALLOC
        output = output_of([*peer, dtype, side.partition(",")[0]], malloc)
        return dict(json.loads(output.splitlines()[-1]))
    config = f"""model {{ pretrained: "{model}" }} lora {{}} steps: {LORA_STEPS}
        data {{
          files: "{tokens}" sequence_length: {LORA_LENGTH} shuffle: false
          global_batch_size: {LORA_BATCH} micro_batch_size: {LORA_BATCH}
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


def report_lora(trainer: Path, dtype: str, peers: list[str], rounds: int) -> None:
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "model.safe*"])
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        save_tokens(tokens)
        for number in range(1, rounds + 1):
            print(f"Round {number} of {rounds}", file=sys.stderr, flush=True)
            for side in ["tessera", *peers, UNTUNED]:
                runs[side].append(run_side(trainer, side, model, tokens, dtype))
    times = {
        side: median(seconds for run in own for seconds in run["seconds"][WARM_UP_STEPS:])
        for side, own in runs.items()
    }
    peaks = {side: max(run["peak_rss_bytes"] for run in own) for side, own in runs.items()}
    print(heading("Side", "First loss", "Step, ms", "Peak RSS, MiB"))
    for side, own in runs.items():
        figures = (f"{1e3 * times[side]:,.0f}", f"{peaks[side] / 2**20:,.0f}")
        print(row(side.capitalize(), f"{own[0]['losses'][0]:.4f}", *figures))
    speed, memory = times.pop("tessera"), peaks.pop("tessera")
    print(
        f"\n{min(times.values()) / speed:.2f} times as fast as the fastest peer, "
        f"in {memory / min(peaks.values()):.2f} of the smallest one's memory."
    )

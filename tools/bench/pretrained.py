"""Fine-tunes a model's folder beside transformers, each as one process on the same cores."""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import huggingface_hub
import numpy as np
import transformers
from runs import AS_SHIPPED, metrics_in, output_of, peer_settings
from table import heading, row
from workloads import FINE_TUNINGS, HYBRID, WARM_UP_STEPS, zipf_tokens


def run_side(
    trainer: Path, side: str, name: str, model: str, tokens: Path, dtype: str
) -> dict[str, Any]:
    if side != "tessera":
        peer = [sys.executable, str(Path(__file__).with_name("peer_transformers.py")), name]
        mode, environment = peer_settings(side)
        output = output_of([*peer, model, str(tokens), dtype, mode], environment)
        return dict(json.loads(output.splitlines()[-1]))
    workload = FINE_TUNINGS[name]
    config = f"""model {{ pretrained: "{model}" }} {"lora {}" if workload.lora else ""}
        data {{
          files: "{tokens}" sequence_length: {workload.sequence} shuffle: false
          global_batch_size: {workload.batch} micro_batch_size: {workload.batch}
        }}
        optimizer {{ learning_rate: 1e-4 }} steps: {workload.steps}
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


def report(trainer: Path, name: str, model: str, dtype: str, peers: list[str], rounds: int) -> None:
    """Every token is a target, so Tessera saves nothing on unlabelled ones."""
    workload = FINE_TUNINGS[name]
    vocabulary = transformers.AutoConfig.from_pretrained(model).vocab_size
    count = workload.steps * workload.batch * workload.sequence + 1
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, zipf_tokens(vocabulary, count))
        for number in range(1, rounds + 1):
            print(f"Round {number} of {rounds}", file=sys.stderr, flush=True)
            for side in ["tessera", *peers, AS_SHIPPED]:
                runs[side].append(run_side(trainer, side, name, model, tokens, dtype))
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


def report_lora(trainer: Path, dtype: str, peers: list[str], rounds: int) -> None:
    model = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safe*"]
    )
    report(trainer, "lora", model, dtype, peers, rounds)


def report_hybrid(trainer: Path, dtype: str, peers: list[str], rounds: int) -> None:
    """One period of Qwen3.5's layers, with random weights."""
    with tempfile.TemporaryDirectory() as model:
        config = transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
        report(trainer, "hybrid", model, dtype, peers, rounds)

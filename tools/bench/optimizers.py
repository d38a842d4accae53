"""The steps and the time that Muon needs to reach AdamW's best loss on Tiny Shakespeare."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from runs import metrics_in, output_of
from table import heading, row

# Both optimizers get the same rates, each about twice the one before.
RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)
FULL_STEPS = 2000
SHORTER_STEPS = (1400, 1200, 1000)
TRAINING_BYTES = 1_003_854  # Where nanoGPT cuts the text.


@dataclass(frozen=True)
class Outcome:
    loss: float  # The lowest of its validations.
    seconds: float  # Its steps times the median step, which leaves out start-up and validation.


def train(trainer: Path, data: Path, optimizer: str, rate: float, steps: int) -> Outcome:
    """The recipe of configs/shakespeare.textproto, whose decay ends with the run."""
    config = f"""
        data {{ files: '{data}/train.txt' validation_files: '{data}/validation.txt' }}
        optimizer {{
          {"muon {}" if optimizer == "Muon" else ""} learning_rate: {rate}
          schedule {{ final_learning_rate: {rate / 10} }}
        }}
        parallelism {{ tensor {{ degree: 1 }} }} device: CPU checkpoint {{ enabled: false }}
        steps: {steps}"""
    recipe = Path("configs/shakespeare.textproto").absolute()
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--config={recipe}", f"--set={config}", f"--out={out}", "--ranks=2"]
        output_of([str(trainer), *flags], {})
        lines = metrics_in(Path(out))
    loss = min(line["validation_loss"] for line in lines if "validation_loss" in line)
    outcome = Outcome(loss, steps * median(line["step_seconds"] for line in lines))
    print(row(optimizer, rate, steps, f"{loss:.4f}", f"{outcome.seconds:.1f}"), flush=True)
    return outcome


def report_muon(trainer: Path) -> None:
    source = Path(os.environ.get("TESSERA_TEST_DATA", ""), "text/tinyshakespeare.txt")
    if not source.exists():
        sys.exit("This needs Tiny Shakespeare in TESSERA_TEST_DATA. See docs/contributing.md.")
    print(heading("Optimizer", "Learning rate", "Steps", "Validation loss", "Seconds"))
    with tempfile.TemporaryDirectory() as folder:
        data, text = Path(folder), source.read_bytes()
        (data / "train.txt").write_bytes(text[:TRAINING_BYTES])
        (data / "validation.txt").write_bytes(text[TRAINING_BYTES:])
        adamw, muon = {}, {}
        for rate in RATES:
            adamw[rate] = train(trainer, data, "AdamW", rate, FULL_STEPS)
            muon[rate] = train(trainer, data, "Muon", rate, FULL_STEPS)
        goal = min(adamw.values(), key=lambda outcome: outcome.loss)
        best = min(RATES, key=lambda rate: muon[rate].loss)
        runs = {steps: train(trainer, data, "Muon", best, steps) for steps in SHORTER_STEPS}
    runs[FULL_STEPS] = muon[best]
    enough = [steps for steps, outcome in runs.items() if outcome.loss <= goal.loss]
    if not enough:
        print("\nMuon does not reach AdamW's best loss.")
        return
    print(
        f"\nMuon reaches AdamW's best loss in {min(enough) / FULL_STEPS:.2f} of its steps, and "
        f"{runs[min(enough)].seconds / goal.seconds:.2f} of its time."
    )

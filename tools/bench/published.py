"""Plans for H100s: of the race's cells, and beside the runs that other trainers published, with the
fit of the H100's terms to those."""

import itertools
import json
import math
import statistics
import tempfile
from pathlib import Path

from cells import NAMES, config_of
from published_runs import RUNS, Run
from runs import output_of
from table import heading, row

# These were chosen before any run was planned. The others are the test, and no term is fitted to
# them.
FITTED = (
    "torchtitan Llama 3.1 8B, compiled",
    "Megatron-Bridge Llama 3 8B, fp8",
    "OLMo 3 7B",
    "LLM Foundry MPT 13B",
    "LLM Foundry MPT 70B",
    "llmq Qwen2.5 7B",
)
# Each term stays within what the hardware can explain, so that none absorbs a trainer's overheads.
TERMS = {
    "sustained_share": (0.8, 0.85, 0.9, 0.95, 1),
    "collective_share": (0.05, 0.15, 0.25),
    "speed_spread": (0.01, 0.02, 0.03),
}


def report_cells(trainer: Path) -> None:
    """The planner's account of the race's cells."""
    print(
        heading(
            "Cell",
            "Step, ms",
            "Memory, GiB",
            "Launches",
            "Passes",
            "GB that the passes move",
            "Their share of the step",
        )
    )
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--ranks=1", "--hardware=h100", f"--set={config_of(name, Path(folder))}"]
            plan = json.loads(output_of([str(trainer), "plan", "--json", *flags], {}))
        launches, seconds = plan["launches"], plan["step_seconds"]
        counts = (1e3 * seconds, launches["all"], launches["passes"], launches["pass_bytes"] / 1e9)
        step, *others = (f"{count:,.0f}" for count in counts)
        memory = f"{plan['peak_bytes_per_rank'] / 2**30:.1f}"
        share = f"{plan['seconds_in']['passes over memory'] / seconds:.0%}"
        print(row(f"`{name}`", step, memory, *others, share), flush=True)


def planned_rate(trainer: Path, run: Run, terms: str = "") -> float:
    """Tokens a second of one GPU."""
    with tempfile.NamedTemporaryFile("w") as overlay:
        overlay.write(f"{run.hardware} {terms}")
        overlay.flush()
        flags = [f"--ranks={run.gpus}", "--hardware=h100", f"--hardware={overlay.name}"]
        flags += ["--expert_spread=0"] * run.balanced_experts
        plan = output_of([str(trainer), "plan", "--json", *flags, f"--set={run.config}"], {})
    return float(json.loads(plan)["tokens_per_second"]) / run.gpus


def report_published(trainer: Path) -> None:
    print(heading("Run", "GPUs", "Use", "Published", "Planned", "Ratio", "What differs"))
    for run in sorted(RUNS, key=lambda run: run.name not in FITTED):
        rate = planned_rate(trainer, run)
        use = "Fit" if run.name in FITTED else "Test"
        figures = (
            f"{run.tokens_per_second:,}",
            f"{rate:,.0f}",
            f"{rate / run.tokens_per_second:.2f}",
        )
        print(row(run.name, run.gpus, use, *figures, run.differs), flush=True)


def report_fit(trainer: Path) -> None:
    """Prints the values of the terms with the least squared error in the logarithm."""
    runs = [run for run in RUNS if run.name in FITTED]
    errors = {}
    for values in itertools.product(*TERMS.values()):
        terms = " ".join(f"{name}: {value}" for name, value in zip(TERMS, values, strict=True))
        ratios = [planned_rate(trainer, run, terms) / run.tokens_per_second for run in runs]
        errors[terms] = math.sqrt(statistics.mean(math.log(ratio) ** 2 for ratio in ratios))
    print(heading("Terms", "Root mean square of the log ratios"))
    for terms in sorted(errors, key=lambda terms: errors[terms])[:5]:
        print(row(terms, f"{errors[terms]:.3f}"))

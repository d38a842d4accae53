"""A whole step of AlphaFold beside DeepMind's in JAX, and the activations that a rank keeps."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from peer_tuning import TUNED
from runs import metrics_in, output_of
from table import heading, row

# AlphaFold2's widths and structure module, with fewer blocks.
MODEL: dict[str, Any] = {
    "evoformer": {
        "blocks": 2,
        "msa_dim": 256,
        "pair_dim": 128,
        "single_dim": 384,
        "msa_heads": 8,
        "pair_heads": 4,
        "multiplication_dim": 128,
        "outer_product_dim": 32,
        "transition_factor": 4,
    },
    "extra_msa": {"blocks": 1, "dim": 64},
    "template_stack": {"blocks": 1, "dim": 64, "heads": 4, "transition_factor": 2},
    "structure": {
        "layers": 8,
        "heads": 12,
        "head_dim": 16,
        "query_points": 4,
        "value_points": 8,
        "angle_dim": 128,
    },
    "plddt_dim": 128,
    "violation_weight": 0,
}
SAMPLE = {"sequences": 64, "extra_sequences": 256, "max_templates": 2}
RESIDUES, STEPS, WARM_UP_STEPS = 70, 7, 2


def textproto(fields: dict[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {textproto(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in fields.items()
    )


def write_protein(folder: Path) -> None:
    """2Q2K, with both of its chains as templates, and unrelated rows that fill its alignment."""
    data = Path(os.environ["TESSERA_TEST_DATA"], "protein")
    shutil.copy(data / "2q2k.cif", folder)
    query = (data / "2q2k_A_bfd_uniclust_hits.a3m").read_text().splitlines()[1]
    lines = (data / "deep_1024x73.a3m").read_text().splitlines()[1::2]
    rows = ["".join(x for x in line if not x.islower())[:RESIDUES] for line in lines]
    (folder / "a.a3m").write_text("".join(f">\n{letters}\n" for letters in [query, *rows]))
    chains = [{"structure": "2q2k.cif", "chain": chain} for chain in "AB"]
    protein = {"alignments": "a.a3m", **chains[0], "templates": chains}
    (folder / "set.jsonl").write_text(json.dumps(protein))


def run_tessera(trainer: Path, folder: Path, degree: int, recompute: bool) -> list[dict[str, Any]]:
    config = f"""model {{ alphafold {{ {textproto(MODEL)} recycles: 0 zero_init: false }} }}
        data {{
          files: "{folder}/set.jsonl" sequence_length: {RESIDUES} global_batch_size: 1
          alignments {{ {textproto(SAMPLE)} deleted_blocks: 0 }}
        }}
        parallelism {{ data {{ param_dtype: FLOAT32 }} axial {{ degree: {degree} }} }}
        recompute {{ every: {int(recompute)} }}
        device: CPU checkpoint {{ enabled: false }} steps: {STEPS}"""
    out = Path(tempfile.mkdtemp(dir=folder))
    output_of([str(trainer), f"--ranks={degree}", f"--out={out}", f"--set={config}"], {})
    return metrics_in(out)[WARM_UP_STEPS:]


def run_jax(folder: Path, recompute: bool) -> dict[str, Any]:
    lock = "tools/build/locks/alphafold.lock"
    python = Path(output_of(["tools/build/install_env.sh", lock], {}).strip(), "bin/python")
    command = [python, Path(__file__).with_name("peer_alphafold.py"), json.dumps(MODEL)]
    command += [json.dumps(SAMPLE | {"residues": RESIDUES}), folder / "a.a3m", folder / "2q2k.cif"]
    output = output_of([*map(str, command), str(STEPS), str(int(recompute))], TUNED)
    result: dict[str, Any] = json.loads(output.splitlines()[-1])
    return result


def report_alphafold(trainer: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_protein(folder)
        print(heading("Recomputation", "Tessera, ms", "JAX, ms", "Speed-up"))
        for recompute in (False, True):
            lines = run_tessera(trainer, folder, 2, recompute)
            ours = median(line["step_seconds"] for line in lines)
            theirs = median(run_jax(folder, recompute)["seconds"][WARM_UP_STEPS:])
            times = (f"{1e3 * seconds:,.0f}" for seconds in (ours, theirs))
            print(row("yes" if recompute else "no", *times, f"{theirs / ours:.2f}"), flush=True)
        print("\n" + heading("Axial degree", "Activations a rank, MiB", "Share"))
        saved = {
            degree: max(x["activation_bytes"] for x in run_tessera(trainer, folder, degree, False))
            for degree in (1, 2, 4)
        }
        for degree, count in saved.items():
            print(row(degree, f"{count / 2**20:,.0f}", f"{count / saved[1]:.3f}"))

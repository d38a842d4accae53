"""The two sides of the GPU race train the same models. Here they are small, and on the CPU."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from programs import RUNFILES, column, train, trainer
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

sys.path.append(str(RUNFILES / "tools/bench/gpu"))
import cells
import race_models


@pytest.mark.parametrize(
    "name", ["1b-accumulated", "qwen3-experts", "1b-lora", "1b-muon", "hybrid"]
)
def test_both_sides_have_the_same_parameters_and_learn(name, monkeypatch):
    kernels = SimpleNamespace(chunk_gated_delta_rule=torch_chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    whole = cells.CELLS[name]
    sizes = {"dim": 32, "heads": 2, "kv_heads": 1, "ffn": 48, "vocab": 64, "sequence": 16}
    cell = replace(whole, **sizes, layers=4, experts=min(whole.experts, 8), top_k=2)
    monkeypatch.setitem(cells.CELLS, name, cell)
    config = cells.config_of(name, Path.cwd())
    plan = json.loads(trainer("plan", "--json", "--ranks=1", f"--set={config}"))
    train("out", config)

    torch.manual_seed(0)
    master, model, forward = race_models.llama(cell, compiled=False)
    assert sum(weight.numel() for weight in model.parameters()) == plan["parameters"]
    before = [weight.clone() for weight in master.parameters()]
    step, loss = race_models.step_of(master, model, forward, cell, compiled=False, graphed=False)
    for _ in range(cells.STEPS):
        step()
    assert loss.item() == pytest.approx(column("out", "loss")[-1], abs=0.2)
    for old, new in zip(before, master.parameters(), strict=True):
        assert old.equal(new) != new.requires_grad


def test_the_helix_is_a_structure_with_templates(monkeypatch):
    monkeypatch.setattr(cells, "RESIDUES", 8)
    monkeypatch.setattr(cells, "BLOCKS", 1)
    small = "steps: 1 data { alignments { sequences: 4 extra_sequences: 4 } }"
    train("out", cells.config_of("alphafold", Path.cwd()), small)
    assert column("out", "backbone_fape")[0] > 0

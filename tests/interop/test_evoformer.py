"""The Evoformer against its PyTorch peer, the peer against DeepMind's, and OpenFold's files."""

import re
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from models import ONE_STEP, gradients_of
from PIL import Image
from programs import RUNFILES, column, run, train, trainer
from safetensors.torch import load_file, save_file

sys.path.append(str(RUNFILES / "tools/bench"))
from peer_evoformer import Evoformer, Stack
from workloads import Trunk

SIZES = Trunk(2, 8, 6, 10, 4, 3, 2, 5, 4, 3, 2)  # Those of the reference file.
SMALL = "data { sequence_length: 7 global_batch_size: 1 alignments { sequences: 3 } }"
FROZEN = "steps: 1 optimizer { learning_rate: 0 }"


def test_the_peer_matches_the_reference():
    file = load_file(RUNFILES / "tests/references/evoformer.safetensors")
    stack = Stack(SIZES, recompute=True).double().eval()
    stack.load_state_dict({name: file[f"weight.{name}"] for name in stack.state_dict()})
    inputs = {name: file[f"input.{name}"].requires_grad_() for name in ("msa", "pair")}
    msa, pair = stack(*inputs.values(), file["input.msa_mask"], file["input.pair_mask"])
    masks = {name: file[f"input.{name}_mask"][..., None] for name in inputs}
    outputs = {"msa": msa * masks["msa"], "pair": pair * masks["pair"]}
    outputs["single"] = stack.linear(msa[:, 0]) * masks["msa"][:, 0]
    sum((value * file[f"cotangent.{name}"]).sum() for name, value in outputs.items()).backward()
    ours = {f"output.{name}": value for name, value in outputs.items()}
    ours |= {f"grad.input.{name}": value.grad for name, value in inputs.items()}
    ours |= {f"grad.weight.{name}": value.grad for name, value in stack.named_parameters()}
    torch.testing.assert_close(ours, {name: file[name] for name in ours}, rtol=0, atol=1e-9)


def test_the_whole_trunk_matches_the_peer():
    """With all of one sequence hidden and no crop, the batch is known. It has 40 residues."""
    torch.manual_seed(1)
    model = Evoformer(SIZES).double().eval()
    save_file(model.state_dict(), "weights.safetensors")
    rows, points = torch.randint(7, (2, 40)), (20 * torch.rand(40, 3).double()).round(decimals=3)
    query, other = ("".join("ARNDCQE"[residue] for residue in row) for row in rows)
    Path("a.a3m").write_text(f">\n{query[:3]}kk{query[3:]}\n>\n{other}\n")
    names = ["ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU"]
    Path("a.pdb").write_text(
        "".join(
            f"ATOM  {i:5}  {atom}  {names[residue]} A{i + 1:4}    {x:8.3f}{y:8.3f}{z:8.3f}\n"
            for i, (residue, (x, y, z)) in enumerate(zip(rows[0], points.tolist(), strict=True))
            for atom in ("CA", "CB")
        )
    )
    Path("set.jsonl").write_text('{"alignments": ["a.a3m"], "structure": "a.pdb"}')
    deletions = torch.zeros_like(rows)
    deletions[0, 3] = 2
    edges = torch.linspace(2.3125, 21.6875, 63, dtype=torch.double)
    batch = {
        "msa": torch.stack([rows[0], torch.full((40,), 22)]),
        "deletions": deletions,
        "msa_mask": torch.ones(2, 40),
        "msa_targets": torch.stack([torch.full((40,), -100), rows[1]]),
        "distance_bins": (torch.cdist(points, points)[..., None] > edges).sum(-1),
    }
    loss = model({name: value[None] for name, value in batch.items()})
    loss.backward()

    config = """model { evoformer { msa_dropout: 0 pair_dropout: 0 } }
        init { from: 'weights.safetensors' }
        data { files: 'set.jsonl' validation_files: 'set.jsonl' global_batch_size: 1
               validate_on_training_files: true
               sequence_length: 43 alignments { sequences: 3 hidden_fraction: 1 } }
        parallelism { data { param_dtype: FLOAT64 } axial { degree: 3 } }"""
    # The manifest has the suffix of chats, but nothing is chosen as for fine-tuning.
    assert "To fit" not in train("out", SIZES.config(), config, ONE_STEP, ranks=3)
    assert column("out", "loss") == pytest.approx([loss.item()], abs=1e-10)
    wanted = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}
    torch.testing.assert_close(gradients_of("out"), wanted, rtol=0, atol=1e-10)

    picture = Image.open("out/pictures/contacts-1.png")
    assert picture.size == (810, 400)
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(400, 810)
    assert torch.equal(pixels[::10, 410::10] == 0, torch.cdist(points, points) < 7.9375)


def older(name):
    moved = r"(pair_stack\.|(?=msa_transition|outer_product_mean))"
    return re.sub(r"(blocks\.\d+\.)" + moved, r"\1core.", name)


@pytest.mark.parametrize("kind", ["bare stack", "older names", "training checkpoint"])
def test_openfolds_files_load_and_export_under_todays_names(kind):
    model = Evoformer(SIZES)
    weights = model.state_dict()
    whole = weights | {"structure_module.linear_in.weight": torch.ones(2, 3).t()}
    stored = {
        "bare stack": model.evoformer.state_dict(),
        "older names": {older(name): value for name, value in whole.items()},
        "training checkpoint": {
            "config": Namespace(sizes=SIZES),
            "state_dict": {},
            "ema": {"params": whole},
        },
    }
    assert "evoformer.blocks.1.core.tri_mul_in.linear_g.bias" in stored["older names"]
    torch.save(stored[kind], "é 1.pt")
    run("tools/convert_openfold", ["é 1.pt", "é 1.safetensors"], 0)
    start = "init { from: 'é 1.safetensors' } parallelism { tensor { degree: 2 } }"
    said = train("out", SIZES.config(), SMALL, FROZEN, start, ranks=4)
    assert ("14 tensors start afresh" in said) == (kind == "bare stack")
    trainer("export", "--out=out", "--to=exported")
    exported = load_file("exported/model.safetensors")
    assert exported.keys() == weights.keys()
    for name in weights:
        if kind != "bare stack" or name.startswith("evoformer."):
            assert torch.equal(exported[name], weights[name])
    train("again", SIZES.config(), SMALL, FROZEN, "init { from: 'exported' }")
    assert column("again", "loss") == pytest.approx(column("out", "loss"), abs=1e-5)


def test_the_converter_refuses_other_files_and_replaces_none():
    torch.save({"weight": torch.ones(1)}, "other.pt")
    Path("text.pt").write_text("text")
    for arguments, message in [
        (["other.pt", "a"], "no weights of an Evoformer"),
        (["text.pt", "a"], "no file of PyTorch's"),
        (["none.pt", "a"], "No such file"),
        (["other.pt", "text.pt"], "text.pt exists"),
    ]:
        assert message in run("tools/convert_openfold", arguments, 2)

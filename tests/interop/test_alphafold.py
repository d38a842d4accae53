"""The weights of DeepMind and of OpenFold, as an AlphaFold takes and gives them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from programs import RUNFILES, run, train, trainer
from safetensors.torch import load_file

REFERENCES = RUNFILES / "tests/references"


def exported_after_a_step(model):
    """The step has a learning rate of 0."""
    sample = "alignments { sequences: 2 validation_draws: 1 }"
    data = f"data {{ sequence_length: 8 global_batch_size: 1 {sample} }}"
    frozen = "steps: 1 optimizer { learning_rate: 0 } parallelism { tensor { degree: 2 } }"
    train("out", f"model {{ pretrained: '{model}' }}", data, frozen, ranks=2)
    trainer("export", "--out=out", "--to=exported")
    return load_file("exported/model.safetensors")


@pytest.mark.parametrize("has_templates_and_ptm", [True, False])
def test_deepminds_parameters_load_whole_at_their_full_widths(has_templates_and_ptm):
    """Only the 48 blocks are cut to 2."""
    draw, arrays = np.random.default_rng(1), {}
    for line in (REFERENCES / "model_1_ptm_shapes.txt").read_text().splitlines():
        name, *shape = line.split()
        if has_templates_and_ptm or not re.search("template|aligned_error", name):
            shape[0] = 2 if "evoformer_iteration" in name else shape[0]
            arrays[name] = 0.05 * draw.standard_normal(list(map(int, shape)), np.float32)
    np.savez("params.npz", **arrays)
    run("tools/convert_openfold", ["params.npz", "model"], 0)
    config = json.loads(Path("model/config.json").read_text())
    assert config["evoformer"]["msa_head_dim"] == 32
    assert config["structure"]["value_points"] == 8

    Path("a.a3m").write_text(">q\nMKVLAW\n>r\nMRV-AW\n")
    trainer("predict", "--set=model { pretrained: 'model' }", "--input=a.a3m", "--to=a.pdb")
    assert Path("a.pdb").read_text().count(" CA ") == 6
    assert Path("a.pae.json").exists() == has_templates_and_ptm
    exported = exported_after_a_step("model")
    assert sum(x.numel() for x in exported.values()) == sum(x.size for x in arrays.values())
    torch.testing.assert_close(exported, load_file("model/model.safetensors"), rtol=0, atol=0)


def test_a_checkpoint_of_openfold_1_exports_under_todays_names():
    stored = load_file(REFERENCES / "alphafold.safetensors")
    weights = {name[7:]: x for name, x in stored.items() if name.startswith("weight.")}

    def older(name):
        name = name.replace("template_embedder.", "").replace("_points.linear.", "_points.")
        name = name.replace("template_single_embedder", "template_angle_embedder")
        moved = r"(pair_stack\.|(?=msa_transition|outer_product_mean))"
        return re.sub(r"(blocks\.\d+\.)" + moved, r"\1core.", name)

    torch.save({"ema": {"params": {older(name): x for name, x in weights.items()}}}, "old.ckpt")
    run("tools/convert_openfold", ["old.ckpt", "model"], 0)
    torch.testing.assert_close(exported_after_a_step("model"), weights, rtol=0, atol=0)


def test_other_models_are_refused():
    key = "alphafold/alphafold_iteration/evoformer/~_relative_encoding/position_activations//bias"
    np.savez("multimer.npz", **{key: np.ones(3)})
    assert "for one chain" in run("tools/convert_openfold", ["multimer.npz", "model"], 2)
    torch.save({"blocks.0.msa_att_row.linear_z.weight": torch.ones(2, 2)}, "trunk.pt")
    assert "not the whole" in run("tools/convert_openfold", ["trunk.pt", "model"], 2)
    assert not list(Path().glob("model*"))

"""The families with linear attention: over several chunks of the delta rule, on the fast kernels,
and inside multimodal folders."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, HYBRIDS, exact_model, save_family
from models import ONE_STEP, SIZES, batches_of, edit_config, loss_of, relative_error
from programs import column, train, trainer
from safetensors.torch import load_file, save_file
from samples import BATCH, FLOAT64, LENGTH, PRETRAINED, UNCHANGED, save_tokens
from test_families import gradients_in_transformers_names

WEIGHTS = "model/model.safetensors"
RING = "parallelism { context { degree: 2 method: RING } }"


def save_with_long_memory(name: str) -> None:
    """transformers' own decays forget a token within a few more, which would hide the states."""
    save_family("model", name)
    weights = load_file(WEIGHTS)
    for key, weight in weights.items():
        if key.endswith("A_log"):
            weight.copy_(torch.linspace(-7, 1, len(weight)))
    save_file(weights, WEIGHTS, {"format": "pt"})


def expect_gradients_of(model: torch.nn.Module, tolerance: float) -> None:
    ours = gradients_in_transformers_names("out")
    errors = {key: relative_error(ours[key], x.grad) for key, x in model.named_parameters()}
    print(f"Largest error of a gradient: {max(errors.values()):.1e}")
    assert {key: error for key, error in errors.items() if not error < tolerance} == {}


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize(
    "layout, ranks", [(FLOAT64, 1), ("", 1), (RING, 2)], ids=["float64", "kernels", "context"]
)
def test_a_hybrid_has_the_loss_and_gradients_of_transformers_over_several_chunks(
    name: str, layout: str, ranks: int
) -> None:
    save_with_long_memory(name)
    tokens = np.random.default_rng(1).integers(101, size=2 * 203 + 1)
    np.save("tokens.npy", tokens)
    with exact_model("model") as model:
        loss = loss_of(model, batches_of(tokens, 203, 2)[0])
        loss.backward()
    data = "data { sequence_length: 203 global_batch_size: 2 }"
    train("out", PRETRAINED, ONE_STEP, data, layout, ranks=ranks)
    is_exact = layout == FLOAT64
    assert column("out", "loss") == pytest.approx([loss.item()], abs=1e-9 if is_exact else 1e-5)
    expect_gradients_of(model, 1e-6 if is_exact else 1e-4)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_packed_hybrid_has_the_gradients_of_its_documents_one_by_one(name: str) -> None:
    save_with_long_memory(name)
    tokens, starts = np.random.default_rng(1).integers(101, size=190), [0, 70, 72, 75, 190]
    np.save("tokens.npy", tokens)
    np.save("tokens.starts.npy", np.array(starts, dtype=np.uint64))
    with exact_model("model") as model:
        documents = torch.as_tensor(tokens).tensor_split(starts[1:-1])
        losses = [loss_of(model, row[None]) * (len(row) - 1) for row in documents]
        loss = torch.stack(losses).sum() / (len(tokens) - len(documents))
        loss.backward()
    packed = "data { pack: true sequence_length: 197 global_batch_size: 1 }"
    train("out", PRETRAINED, ONE_STEP, FLOAT64, packed, RING, ranks=2)
    assert column("out", "loss") == pytest.approx([loss.item()], abs=1e-9)
    Path("tokens.starts.npy").unlink()
    expect_gradients_of(model, 1e-6)


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe"])
def test_a_hybrid_in_a_multimodal_folder_trains_and_the_rest_is_kept(wrapper: str) -> None:
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
    text = SIZES | FAMILIES[f"{wrapper}_text"][0] | {"head_dim": 12, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=text | {"initializer_range": 0.3},
        vision_config=vision | {"out_hidden_size": 24, "num_position_embeddings": 4},
    )
    load = functools.partial(
        transformers.AutoModelForImageTextToText.from_pretrained, experts_implementation="eager"
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    save_file(load_file(WEIGHTS) | {"mtp.fc.weight": torch.ones(2, 3)}, WEIGHTS, {"format": "pt"})
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    loss = loss_of(load("model").eval(), batch).item()
    train("out", PRETRAINED, UNCHANGED, ranks=2)
    assert column("out", "loss") == pytest.approx([loss], abs=1e-5)

    trainer("export", "--out=out", "--to=exported")
    exported, report = load("exported", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), load("model").state_dict(), rtol=0, atol=0)
    assert exported.config.text_config.rope_parameters == rope
    assert "mtp.fc.weight" in load_file("exported/model.safetensors")


def test_a_hybrid_from_scratch_learns_with_muon_and_exports_as_a_qwen3_5() -> None:
    model = """model { llama {
        dim: 32 layers: 2 vocab_size: 256 norm: ZERO_CENTERED_RMS qk_norm: PER_HEAD
        attention_output_gate: true layer_overrides { all_but_every: 2 mixer: GATED_DELTA_NET }
    } }"""
    train("out", model, "steps: 30 optimizer { muon {} learning_rate: 0.01 }", ranks=2)
    losses = column("out", "loss")
    assert losses[-1] < losses[0] - 2
    trainer("export", "--out=out", "--to=exported")
    config = json.loads(Path("exported/config.json").read_text())
    assert config["model_type"] == "qwen3_5_text"
    assert config["layer_types"] == ["linear_attention", "full_attention"]


@pytest.mark.parametrize(
    "key, value",
    [
        ("hidden_act", "gelu"),
        ("layer_types", ["linear_attention", "sliding_attention"]),
        ("linear_num_key_heads", 0),
    ],
)
def test_other_maths_in_a_hybrid_is_refused_by_name(key: str, value: object) -> None:
    save_family("model", "qwen3_5_text")
    edit_config("model", **{key: value})
    assert f"model/config.json: {key}" in train("out", PRETRAINED, status=2)

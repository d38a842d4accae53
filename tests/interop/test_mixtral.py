"""Mixtral folders in and out, against transformers."""

import shutil

import pytest
import torch
from models import (
    ONE_STEP,
    batches_of,
    edit_config,
    gradients_of,
    largest_error,
    load_model,
    loss_of,
    save_model,
)
from programs import column, train, trainer
from safetensors.torch import load_file
from samples import BATCH, LENGTH, PRETRAINED, SAMPLES, save_tokens

UNBALANCED = "model { llama { moe { balance_weight: 0 } } }"


def load_mixtral(folder, dtype):
    model = load_model(folder, dtype)
    model.set_experts_implementation("eager")  # The default has no float64.
    return model


def gradients_by_stored_name(model):
    """transformers stacks the experts in memory, and takes them apart as it saves."""
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained("gradients")
    return load_file("gradients/model.safetensors")


@pytest.mark.parametrize("fields", [{}, {"num_experts_per_tok": 3, "sliding_window": 5}])
def test_loss_and_gradients_are_those_of_transformers_at_any_expert_degree(fields):
    save_model("model", "mixtral", num_local_experts=6, **fields)
    model = load_mixtral("model", torch.float64)
    loss = loss_of(model, batches_of(save_tokens(), LENGTH, BATCH)[0])
    loss.backward()
    wanted = gradients_by_stored_name(model)
    for degree in (1, 2, 4):
        for dtype in ("FLOAT64", "FLOAT32"):
            layout = (
                f"parallelism {{ expert {{ degree: {degree} }} data {{ param_dtype: {dtype} }} }}"
            )
            train("out", PRETRAINED, UNBALANCED, ONE_STEP, layout, ranks=degree)
            miss = abs(column("out", "loss")[0] - loss.item())
            error = largest_error(gradients_of("out"), wanted)
            print(f"Degree {degree} in {dtype}: loss {miss:.1e}, gradients {error:.1e}")
            assert miss < 1e-5
            assert error < 1e-4
            shutil.rmtree("out")


@pytest.mark.parametrize("pretrained", [True, False])
def test_an_export_from_the_whole_mesh_has_the_same_loss_in_transformers(pretrained):
    save_model("model", "mixtral", num_local_experts=3, router_aux_loss_coef=0.125)
    rows = torch.cat(batches_of(save_tokens(), LENGTH, BATCH))
    new = """model { llama { vocab_size: 101 dim: 16 layers: 2 heads: 2 init_std: 0.3
        moe { experts: 5 top_k: 1 balance_weight: 0.25 } } }"""
    train(
        "out",
        PRETRAINED if pretrained else new + SAMPLES,
        "steps: 2 data { validation_files: 'tokens.npy' micro_batch_size: 1 }",
        "data { validate_on_training_files: true }",
        "parallelism { pipeline { degree: 2 } context { degree: 2 } expert { degree: 2 } }",
        ranks=4,
    )
    trainer("export", "--out=out", "--to=exported")
    exported = load_mixtral("exported", torch.float32)
    assert exported.config.router_aux_loss_coef == 0.25 / exported.config.num_experts_per_tok
    [entropy] = column("out", "validation_cross_entropy")
    assert loss_of(exported, rows).item() == pytest.approx(entropy, abs=1e-5)
    [balance] = column("out", "validation_expert_balance")
    assert column("out", "validation_loss") == [entropy]
    assert balance > 0.9


def test_what_only_one_side_has_is_refused_by_name():
    save_model("model", "mixtral")
    save_tokens()
    shared = "steps: 1 init { allow_missing: true } model { llama { moe { shared_experts: 1 } } }"
    train("out", PRETRAINED, shared)
    assert "shared_experts" in trainer("export", "--out=out", "--to=exported", status=2)
    edit_config("model", router_jitter_noise=0.1)
    assert "router_jitter_noise" in train("other", PRETRAINED, status=2)

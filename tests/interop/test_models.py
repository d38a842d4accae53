"""Models from Hugging Face and back, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from models import (
    ONE_STEP,
    batches_of,
    edit_config,
    gradients_of,
    largest_error,
    load_model,
    loss_of,
    optimizer_for,
    save_model,
)
from programs import column, losses, train, trainer
from safetensors.torch import load_file, save_file
from samples import BATCH, LENGTH, PRETRAINED, SAMPLES, save_tokens

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
# What to save, and then what to change in config.json.
KINDS = {
    "llama": ({}, {}),
    "tied": ({"tie_word_embeddings": True, "pad_token_id": 3}, {}),
    "head_dim": ({"head_dim": 10, "num_key_value_heads": 1, "rms_norm_eps": 0.01}, {}),
    "biases": ({"attention_bias": True, "mlp_bias": True}, {}),
    "llama3": ({"head_dim": 16, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}}, {}),
    "older_llama3": (
        {"head_dim": 16},
        {"without": ["rope_parameters"], "rope_theta": 500.0, "rope_scaling": LLAMA3},
    ),
    "oldest_linear": (
        {"num_key_value_heads": 4},
        {
            "without": ["rope_parameters", "head_dim", "num_key_value_heads"],
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
    ),
    "indexed_bfloat16": ({"dtype": torch.bfloat16, "shard_size": "8KB"}, {}),
    "float16": ({"dtype": torch.float16}, {}),
    "mistral": ({"family": "mistral", "sliding_window": 5}, {}),
    "mistral_nemo": (
        {"family": "mistral", "sliding_window": None, "hidden_size": 22, "head_dim": 8},
        {},
    ),
    "qwen2": ({"family": "qwen2", "tie_word_embeddings": True}, {"sliding_window": 4}),
}


def train_in_transformers(batches, rate, dtype):
    """The losses of 3 steps, the first gradients, the change in the weights, and the model."""
    model = load_model("model", dtype)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = optimizer_for(model, rate)
    steps, gradients = [], None
    for batch in batches[:3]:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        gradients = gradients or {name: w.grad.clone() for name, w in model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        steps.append(loss.item())
    optimizer.zero_grad()
    changes = {name: weight.detach() - before[name] for name, weight in model.named_parameters()}
    return steps, gradients, changes, model


def check_against_transformers(tokens, layouts, rate):
    """The oracle is in float64. On a real model, its own float32 may be off by 1e-3."""
    batches = batches_of(tokens, LENGTH, BATCH)
    wanted, gradients, changes, model = train_in_transformers(batches, rate, torch.float64)
    rounded = train_in_transformers(batches, rate, torch.float32)[1:3]
    own = [largest_error(rounded[0], gradients), largest_error(rounded[1], changes)]
    print(f"transformers in float32: gradients {own[0]:.1e}, updates {own[1]:.1e}")
    for ranks, degree in layouts:
        layout = f"parallelism {{ tensor {{ degree: {degree} }} }}"
        for dtype, bound in (("FLOAT64", 1e-4), ("FLOAT32", max(1e-4, 3 * own[0]))):
            precision = f"parallelism {{ data {{ param_dtype: {dtype} }} }}"
            train("first", PRETRAINED, ONE_STEP, layout, precision, ranks=ranks)
            miss = abs(column("first", "loss")[0] - wanted[0])
            error = largest_error(gradients_of("first"), gradients)
            print(f"{ranks} ranks in {dtype}: loss {miss:.1e}, gradients {error:.1e}")
            assert miss < 1e-4
            assert error < bound
            shutil.rmtree("first")

    length = f"steps: 3 optimizer {{ learning_rate: {rate} }}"
    train("out", PRETRAINED, length, layout, ranks=ranks)
    assert column("out", "loss") == pytest.approx(wanted, abs=1e-4)
    trainer("export", "--out=out", "--to=exported")
    exported, start = load_model("exported"), load_model("model")
    assert type(exported) is type(model)
    # The change in the weights, as any 3 steps at all leave the weights themselves close.
    ours = {name: w - start.get_parameter(name) for name, w in exported.named_parameters()}
    print(f"Updates: {largest_error(ours, changes):.1e}")
    assert largest_error(ours, changes) < max(5e-3, 3 * own[1])
    assert loss_of(exported, batches[0]).item() == pytest.approx(
        loss_of(model, batches[0]).item(), abs=1e-4
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_model_trains_as_in_transformers(kind):
    fields, edits = KINDS[kind]
    save_model("model", **fields)
    edit_config("model", **edits)
    check_against_transformers(save_tokens(), [(1, 1), (4, 2)], rate=1e-3)


def test_smollm2_trains_as_in_transformers(smollm2):
    Path("model").symlink_to(smollm2)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokens = tokenizer.encode(json.__doc__)
    np.save("tokens.npy", tokens)
    check_against_transformers(tokens, [(1, 1), (6, 3)], rate=1e-4)
    chat = [{"role": "user", "content": "Grüß dich"}]
    assert transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template(
        chat
    ) == tokenizer.apply_chat_template(chat)


def test_a_llama_block_overrides_the_folder_and_is_exported():
    save_model("model")
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    train(
        "out",
        PRETRAINED,
        "steps: 1 optimizer { learning_rate: 0 } model { llama { rope_theta: 7 } }",
    )
    trainer("export", "--out=out", "--to=exported")
    assert abs(column("out", "loss")[0] - loss_of(load_model("model"), batch).item()) > 1e-3
    edit_config("model", rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    for folder in ("model", "exported"):
        assert column("out", "loss") == pytest.approx(
            [loss_of(load_model(folder), batch).item()], abs=1e-5
        )


@pytest.mark.parametrize(
    "fields",
    [
        "",
        "qkv_bias: true",
        "sliding_window: 3",
        "heads: 6 head_dim: 4",
        "rope_scaling { kind: LLAMA3 factor: 2 }",
        "rope_scaling { kind: LLAMA3 factor: 4 low_freq_factor: 2 high_freq_factor: 3 "
        "original_length: 16 }",
    ],
)
def test_a_model_from_scratch_exports_too(fields):
    rows = torch.cat(batches_of(save_tokens(), LENGTH, BATCH))
    model = "model { llama { vocab_size: 101 dim: 16 layers: 1 heads: 2 init_std: 0.3 } }"
    train(
        "out",
        model,
        SAMPLES,
        f"model {{ llama {{ {fields} }} }} data {{ validation_files: 'tokens.npy' }}",
        "data { validate_on_training_files: true }",
        "steps: 2 validate_every_steps: 1 checkpoint { every_steps: 1 }",
        "parallelism { tensor { degree: 2 } }",
        ranks=4,
    )
    trainer("export", "--out=out", "--to=exported", "--step=1")
    assert loss_of(load_model("exported"), rows).item() == pytest.approx(
        column("out", "validation_loss")[0], abs=1e-5
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_export_gives_back_the_bits_that_came_in(dtype):
    save_model("model", dtype=getattr(torch, dtype))
    save_tokens()
    train("out", PRETRAINED, "steps: 1 optimizer { learning_rate: 0 }", ranks=3)
    trainer("export", "--out=out", "--to=exported", f"--dtype={dtype}")
    torch.testing.assert_close(
        load_file("exported/model.safetensors"),
        load_file("model/model.safetensors"),
        rtol=0,
        atol=0,
    )
    assert load_model("exported", dtype="auto").dtype == getattr(torch, dtype)
    assert "exported is not empty" in trainer("export", "--out=out", "--to=exported", status=2)


@pytest.mark.parametrize(
    "key, value",
    [
        ("model_type", "gemma"),
        ("architectures", ["LlamaForSequenceClassification"]),
        ("hidden_act", "relu2"),
        ("partial_rotary_factor", 0.5),
        ("rope_scaling", {"rope_type": "proportional"}),
        ("rope_parameters", {"rope_type": "dynamic", "factor": 2}),
        ("layer_types", ["sliding_attention", "full_attention"]),
        ("quantization_config", {"bits": 4}),
        ("auto_map", {"AutoModelForCausalLM": "own.Model"}),
        ("hidden_size", "24"),
        ("vocab_size", 1e30),
        ("num_hidden_layers", None),
    ],
)
def test_other_maths_and_absurd_values_are_refused_by_name(key, value):
    save_model("model")
    edit_config("model", **{key: value})
    assert f"model/config.json: {key}" in train("out", PRETRAINED, status=2)


def test_tensors_that_do_not_fit_are_listed():
    save_model("model")
    save_tokens()
    weights = load_file("model/model.safetensors")
    weights["value_head.weight"] = weights.pop("lm_head.weight")
    weights["model.norm.weight"] = torch.ones(5)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    save_file(weights, "model/model.safetensors")
    listed = "Missing:\n  lm_head.weight\nExtra:\n  value_head.weight\n"
    listed += "Misshapen:\n  model.norm.weight is [5], and should be [24]\n"
    assert listed in train("out", PRETRAINED, ranks=2, status=2)
    assert not Path("out").exists()


def test_text_is_not_read_as_bytes_if_the_models_tokenizer_is_damaged():
    save_model("model", vocab_size=256)
    Path("a.txt").write_text("To be, or not to be. " * 9)
    config = [PRETRAINED, "data { files: 'a.txt' } steps: 1"]
    train("bytes", *config)
    Path("model/tokenizer.json").write_text("{}")
    assert "Cannot load the tokenizer.json" in train("out", *config, status=2)


def test_config_json_as_people_save_it():
    save_model("model")
    save_tokens()
    wanted = losses(PRETRAINED, "steps: 1")
    path = Path("model/config.json")
    text = json.dumps(
        json.loads(path.read_text()) | {"note": "déjà vu"}, indent=2, ensure_ascii=False
    )
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    train("out", PRETRAINED, "steps: 1")
    assert column("out", "loss") == wanted
    trainer("export", "--out=out", "--to=exporté ici")
    assert load_model("exporté ici").config.note == "déjà vu"
    # Without it, transformers takes any large tokenizer for one of Mistral's with a fault.
    assert "transformers_version" in Path("exporté ici/config.json").read_text()

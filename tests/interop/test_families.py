"""Each family of decoders, in and out, against transformers in float64."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, exact_model, save_family
from models import ONE_STEP, batches_of, edit_config, gradients_of, load_model, loss_of
from programs import column, train, trainer
from safetensors.torch import load_file, save_file
from samples import BATCH, FLOAT64, LENGTH, PRETRAINED, SAMPLES, UNCHANGED, save_tokens


def gradients_in_transformers_names(out):
    """They go through an export as if they were weights, which rounds them to float32."""
    Path("gradients").mkdir()
    save_file(gradients_of(out), "gradients/all.safetensors")
    start = "init { from: 'gradients/all.safetensors' allow_missing: true }"
    train("carrier", PRETRAINED, UNCHANGED, start)
    trainer("export", "--out=carrier", "--to=carried")
    return dict(load_model("carried").named_parameters())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_the_loss_gradients_and_logits_of_transformers(name):
    save_family("model", name)
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    with exact_model("model") as model:
        logits = model(batch).logits
        loss = loss_of(model, batch)
        loss.backward()

    mesh = "parallelism { tensor { degree: 2 } } optimizer { learning_rate: 0 }"
    train("out", PRETRAINED, ONE_STEP, FLOAT64, mesh, ranks=2)
    assert column("out", "loss") == pytest.approx([loss.item()], abs=1e-9)
    ours = gradients_in_transformers_names("out")
    wanted = {key: weight.grad for key, weight in model.named_parameters() if weight.numel()}
    errors = {key: ((ours[key] - g).norm() / g.norm()).item() for key, g in wanted.items()}
    print(f"Largest error of a gradient: {max(errors.values()):.1e}")
    assert {key: error for key, error in errors.items() if not error < 1e-6} == {}

    trainer("export", "--out=out", "--to=exported")
    assert type(load_model("exported")) is type(model)
    with exact_model("exported") as exported:
        torch.testing.assert_close(exported(batch).logits, logits, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_found_again_from_its_options_alone(name):
    """A run that has no config.json must find a family, and write every key itself."""
    save_family("model", name)
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    Path("model/model.safetensors").unlink()
    train("first", PRETRAINED, "model { from_scratch: true } steps: 1")
    [stored] = Path("first").glob("checkpoints/*/note-config.textproto")
    model = re.search(r"^  llama {.*?^  }", stored.read_text(), re.M | re.S)[0]
    validation = "data { validation_files: 'tokens.npy' validate_on_training_files: true }"
    np.save("tokens.npy", torch.cat([batch[:, :-1].flatten(), batch[-1, -1:]]))
    train(
        "out",
        f"model {{ {model} }}",
        SAMPLES,
        validation,
        "steps: 2 model { llama { init_std: 0.3 } }",
    )
    trainer("export", "--out=out", "--to=exported")
    assert loss_of(load_model("exported"), batch).item() == pytest.approx(
        column("out", "validation_loss")[0], abs=1e-5
    )


@pytest.mark.skipif(not os.environ.get("TESSERA_SOAK"), reason="It needs TESSERA_SOAK=1.")
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "precision", ["", "parallelism { data { param_dtype: BFLOAT16 } }", "fp8 { enabled: true }"]
)
def test_a_family_with_random_weights_passes_verify_on_the_whole_mesh(name, precision):
    save_family("model", name)
    save_tokens()
    experts = "expert { degree: 2 }" if "num_experts_per_tok" in FAMILIES[name][0] else ""
    mesh = f"pipeline {{ degree: 2 }} context {{ degree: 2 }} tensor {{ degree: 2 }} {experts}"
    configs = [PRETRAINED, precision, f"parallelism {{ {mesh} }} recompute {{ every: 2 }}"]
    trainer("verify", "--ranks=8", *[f"--set={config}" for config in configs])


@pytest.mark.parametrize("name", ["phi3", "gpt2", "gpt_oss", "gemma3_text"])
def test_packed_documents_have_the_loss_that_each_has_alone(name):
    """Phi-3's first document is longer than LongRoPE's original length, and the others are not."""
    save_family("model", name)
    tokens, starts = save_tokens()[:24], [0, 14, 21, 24]
    np.save("tokens.npy", tokens)
    np.save("tokens.starts.npy", np.array(starts, dtype=np.uint64))
    packed = "data { pack: true sequence_length: 26 global_batch_size: 1 }"
    train("out", PRETRAINED, packed, FLOAT64, UNCHANGED)
    with exact_model("model") as model:
        documents = torch.as_tensor(tokens).tensor_split(starts[1:-1])
        total = sum(loss_of(model, row[None]).item() * (len(row) - 1) for row in documents)
    assert column("out", "loss") == pytest.approx([total / 21], abs=1e-9)


def exported_config(name, *configs):
    save_family("model", name)
    save_tokens()
    train("out", PRETRAINED, UNCHANGED, *configs)
    trainer("export", "--out=out", "--to=exported")
    return load_model("exported").config


def test_overrides_of_layers_add_to_the_familys_pattern():
    mine = "model { llama { layer_overrides { first: 1 sliding_window: 4 } } }"
    config = exported_config("smollm3", mine)
    assert config.no_rope_layers == [1, 0]
    assert config.layer_types == ["sliding_attention", "full_attention"]
    train("out", PRETRAINED, UNCHANGED, mine, "steps: 2")


def test_another_kind_of_rope_scaling_replaces_all_of_the_folders():
    config = exported_config("phi3", "model { llama { rope_scaling { kind: NONE } } }")
    assert config.rope_parameters["rope_type"] == "default"
    assert config.original_max_position_embeddings == config.max_position_embeddings


def test_deepseeks_attention_scale_follows_a_new_factor():
    config = exported_config("deepseek_v3", "model { llama { rope_scaling { factor: 9 } } }")
    assert config.rope_parameters["mscale_all_dim"] == pytest.approx(0.7)


def test_a_gemma_of_another_width_is_still_a_gemma():
    config = exported_config("gemma3_text", "model { from_scratch: true llama { dim: 40 } }")
    assert (config.model_type, config.hidden_size) == ("gemma3_text", 40)


def test_verify_accepts_the_key_bias_whose_gradient_is_zero():
    save_family("model", "gpt2")
    save_tokens()
    precision = "parallelism { data { param_dtype: BFLOAT16 } }"
    trainer("verify", "--ranks=2", f"--set={PRETRAINED} {precision}")


def test_balancing_is_on_only_if_the_folder_asks():
    save_family("model", "qwen3_moe")
    save_tokens()
    for asks, weight in ((False, 0), (True, 0.25 * 2)):
        edit_config("model", output_router_logits=asks, router_aux_loss_coef=0.25)
        train(asks, PRETRAINED, UNCHANGED)
        [entropy], [balance] = (column(str(asks), k) for k in ("cross_entropy", "expert_balance"))
        assert column(str(asks), "loss") == pytest.approx([entropy + weight * balance])


def test_the_selection_bias_moves_against_the_load_and_keeps_float32():
    save_family("model", "deepseek_v3")
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    model, chosen = load_model("model"), []
    router = model.model.layers[1].mlp.gate
    router.register_forward_hook(lambda module, inputs, result: chosen.append(result[2]))
    model(batch[:, :-1])
    counts = chosen[0].flatten().bincount(minlength=6).float()
    settings = """model { llama { moe { bias_update_rate: 0.001 } } } recompute { every: 1 }
        data { micro_batch_size: 1 } parallelism { context { degree: 2 } }"""
    train("out", PRETRAINED, UNCHANGED, settings, ranks=4)
    trainer("export", "--out=out", "--to=exported", "--dtype=bfloat16")
    torch.testing.assert_close(
        load_file("exported/model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"],
        router.e_score_correction_bias + 0.001 * (counts.mean() - counts).sign(),
        rtol=0,
        atol=1e-7,
    )


@pytest.mark.parametrize(
    "fields, named",
    [
        ("qk_norm: PER_HEAD logit_scale: 2", "model.llama.logit_scale is 2"),
        ("moe { experts: 4 scores: SIGMOID }", "model.llama."),
        ("norm: LAYER", "model.llama.norm is LAYER"),
        ("moe { experts: 2 bias_update_rate: 0.1 }", "model.llama.moe.bias_update_rate is 0.1"),
        ("layer_overrides { first: 1 rope_theta: 7 }", "model.llama.rope_theta is"),
    ],
)
def test_an_export_that_no_family_can_express_names_the_option(fields, named):
    train("out", f"steps: 1 model {{ llama {{ dim: 16 layers: 2 {fields} }} }}")
    assert named in trainer("export", "--out=out", "--to=exported", status=2)
    assert not Path("exported").exists()


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("gemma3_text", "final_logit_softcapping", 30),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "layer_types", ["full_attention"]),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt_oss", "swiglu_limit", 5),
        ("smollm3", "no_rope_layers", [1]),
        ("qwen3", "partial_rotary_factor", 0.5),
        ("qwen3_moe", "decoder_sparse_step", 0),
    ],
)
def test_other_maths_in_a_family_is_refused_by_name(name, key, value):
    save_family("model", name)
    edit_config("model", **{key: value})
    assert f"model/config.json: {key}" in train("out", PRETRAINED, status=2)


def test_a_sample_longer_than_the_learned_positions_is_refused():
    save_family("model", "gpt2")
    save_tokens()
    assert "only 64 positions" in train("out", PRETRAINED, "data { sequence_length: 65 }", status=2)


def test_the_real_gpt2_has_transformers_loss_on_real_text(gpt2):
    Path("model").symlink_to(gpt2)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokens = tokenizer.encode(json.__doc__)[:513]
    np.save("tokens.npy", tokens)
    wanted = loss_of(load_model("model"), torch.cat(batches_of(tokens, 256, 2))).item()
    data = """data { files: 'tokens.npy' validation_files: 'tokens.npy' sequence_length: 256
        global_batch_size: 2 validate_on_training_files: true }"""
    train("out", "model { pretrained: 'model' }", data, UNCHANGED)
    print(f"transformers: {wanted:.6f}, Tessera: {column('out', 'validation_loss')[0]:.6f}")
    assert column("out", "validation_loss") == pytest.approx([wanted], abs=1e-4)
    trainer("export", "--out=out", "--to=exported")
    shutil.rmtree("out")
    rows = torch.cat(batches_of(tokens, 256, 2))
    assert loss_of(load_model("exported"), rows).item() == pytest.approx(wanted, abs=1e-6)
    assert transformers.AutoTokenizer.from_pretrained("exported").encode(
        "déjà"
    ) == tokenizer.encode("déjà")

"""Hugging Face folders as people store them, and what an export keeps of them."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from families import save_family
from models import SIZES, batches_of, edit_config, load_model, loss_of, save_model
from programs import column, losses, train, trainer
from safetensors.torch import load_file, save_file
from samples import BATCH, LENGTH, PRETRAINED, SAMPLES, UNCHANGED, save_tokens
from tokenizers import Tokenizer, models
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

WEIGHTS = "model/model.safetensors"


def store(weights):
    save_file(
        {name: x.clone().contiguous() for name, x in weights.items()}, WEIGHTS, {"format": "pt"}
    )


def expect_loss_of(model, *configs, ranks=1):
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    train("out", PRETRAINED, UNCHANGED, *configs, ranks=ranks)
    assert column("out", "loss") == pytest.approx([loss_of(model, batch).item()], abs=1e-5)


@pytest.mark.parametrize("stored", ["head", "both", "different", "no_prefix"])
def test_a_tied_table_loads_as_in_transformers(stored):
    save_model("model", tie_word_embeddings=True)
    weights = load_file(WEIGHTS)
    table = weights["model.embed_tokens.weight"]
    if stored == "no_prefix":
        weights = {name.removeprefix("model."): x for name, x in weights.items()}
    else:
        weights["lm_head.weight"] = table.flip(0) if stored == "different" else table
    if stored == "head":
        del weights["model.embed_tokens.weight"]
    store(weights)
    expect_loss_of(transformers.AutoModelForCausalLM.from_pretrained("model"), ranks=2)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_experts_may_be_stored_fused(name):
    save_model("model", name) if name == "mixtral" else save_family("model", name)
    model = load_model("model")
    store(model.state_dict())
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(WEIGHTS))
    settings = "model { llama { moe { balance_weight: 0 } } } parallelism { expert { degree: 2 } }"
    expect_loss_of(model, settings, ranks=4)


def test_harmless_spellings_and_unused_keys_change_nothing():
    save_model("model")
    save_tokens()
    wanted = losses(PRETRAINED, "steps: 1")
    edit_config(
        "model",
        without=["rope_parameters", "rms_norm_eps"],
        architectures=["LLaMAForCausalLM"],
        hidden_act="swish",
        hidden_size=24.0,
        rope_scaling={"type": "default"},
        quantization_config=None,
        sliding_window=2,
        pretraining_tp=2,
        auto_map={"AutoConfig": "own.Config"},
    )
    assert losses(PRETRAINED, "steps: 1") == wanted


def test_block_scaled_fp8_is_widened_and_the_second_prediction_layer_is_left_out():
    save_family("model", "deepseek_v3")
    wide, published = load_file(WEIGHTS), {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    for name, weight in wide.items():
        published[name] = weight
        if "proj" not in name:
            continue
        rows, columns = weight.shape
        scales = 0.01 + torch.rand(-(-rows // 4), -(-columns // 5))  # The last blocks are short.
        each = scales.repeat_interleave(4, 0).repeat_interleave(5, 1)[:rows, :columns]
        published[name] = (weight / each).to(torch.float8_e4m3fn)
        published[name + "_scale_inv"] = scales
        wide[name] = published[name].float() * each
    store(wide)
    model = load_model("model")
    store(published)
    edit_config("model", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 5]})
    expect_loss_of(model, "parallelism { tensor { degree: 2 } }", ranks=4)
    trainer("export", "--out=out", "--to=exported")
    torch.testing.assert_close(
        load_model("exported").state_dict(), model.state_dict(), rtol=0, atol=0
    )

    edit_config("model", quantization_config={"quant_method": "fp8"})
    assert "do not fit its shape" in train("other", PRETRAINED, status=2)


def test_mxfp4_is_widened():
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "head_dim": 8,
        "max_position_embeddings": 131072,
    }
    save_model("model", "gpt_oss", num_local_experts=3, num_experts_per_tok=2, **sizes)
    wide = load_file(WEIGHTS)
    published = dict(wide)
    for name in [name for name in wide if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = published.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        published |= {name + "_blocks": blocks, name + "_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    store(wide)
    model = load_model("model")
    store(published)
    edit_config("model", quantization_config={"quant_method": "mxfp4"})
    expect_loss_of(model, "parallelism { expert { tensor_degree: 2 } }", ranks=4)
    trainer("export", "--out=out", "--to=exported")
    torch.testing.assert_close(load_file("exported/model.safetensors"), wide, rtol=0, atol=0)


VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


@pytest.mark.parametrize(
    "wrapper, text, vision",
    [
        ("gemma3", "gemma3_text", "siglip_vision_model"),
        ("mistral3", "mistral", "pixtral"),
        ("llava", "llama", "clip_vision_model"),
    ],
)
def test_the_text_model_of_a_multimodal_folder_trains_and_the_rest_is_kept(wrapper, text, vision):
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=SIZES | {"model_type": text, "head_dim": 6, "initializer_range": 0.3},
        vision_config=VISION | {"model_type": vision},
        tie_word_embeddings=wrapper == "gemma3",
    )
    load = transformers.AutoModelForImageTextToText.from_pretrained
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    Path("model/preprocessor_config.json").write_text("{}")
    expect_loss_of(load("model").eval(), "optimizer { learning_rate: 0.01 }", ranks=2)

    Path("out").rename("first")
    train("out", SAMPLES, UNCHANGED, "init { from: 'first' }")
    trainer("export", "--out=out", "--to=second")
    assert load_file("second/model.safetensors").keys() == load_file(WEIGHTS).keys()
    Path("model").rename("moved")
    assert "--set=" in trainer("export", "--out=out", "--to=exported", status=2)
    moved = "--set=model { pretrained: 'moved' }"
    trainer("export", "--out=out", "--to=exported", "--dtype=bfloat16", moved)
    before, after = load_file("moved/model.safetensors"), load_file("exported/model.safetensors")
    assert before.keys() == after.keys()
    for name, tensor in after.items():
        is_trained = "language_model" in name or "lm_head" in name
        assert tensor.dtype == (torch.bfloat16 if is_trained else torch.float32)
        assert torch.equal(tensor, before[name].to(tensor.dtype)) != is_trained, name
    assert not any(load("exported", output_loading_info=True)[1].values())
    assert Path("exported/preprocessor_config.json").exists()


def test_new_tokens_start_at_the_mean_of_the_others():
    save_model("model")
    save_tokens()
    grown = "model { llama { vocab_size: 106 } } parallelism { tensor { degree: 2 } }"
    train("out", PRETRAINED, UNCHANGED, grown, ranks=4)
    trainer("export", "--out=out", "--to=exported")
    before, after = load_file(WEIGHTS), load_model("exported").state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        wanted = torch.cat([before[name], before[name].mean(0).expand(5, -1)])
        torch.testing.assert_close(after[name], wanted)


def test_a_run_from_scratch_exports_every_file_of_the_tokenizer():
    transformers.AutoConfig.for_model("qwen3", **SIZES).save_pretrained("model")
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained("model")
    Path("model/cl100k.tiktoken").write_text("YQ== 0\n")
    save_tokens()
    assert "model.safetensors" in train("out", PRETRAINED, status=2)
    for steps in (1, 2):  # The second resumes.
        train("out", PRETRAINED, f"model {{ from_scratch: true }} steps: {steps}", ranks=2)
    trainer("export", "--out=out", "--to=exported")
    assert load_model("exported").config.model_type == "qwen3"
    for path in Path("model").rglob("*.*"):
        if path.name != "config.json":
            assert Path("exported", *path.parts[1:]).read_bytes() == path.read_bytes()
    assert (
        transformers.AutoTokenizer.from_pretrained("exported").chat_template
        == tokenizer.chat_template
    )
    assert json.loads(Path("exported/config.json").read_text())["head_dim"] == 128

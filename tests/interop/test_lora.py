"""LoRA against PEFT, for each family, and generation against transformers."""

import json
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers
from families import FAMILIES, exact_model, save_family
from models import ONE_STEP, batches_of, loss_of, relative_error, save_model
from programs import RUNFILES, column, train, trainer
from safetensors.torch import load_file
from samples import BATCH, FLOAT64, LENGTH, PRETRAINED, SAMPLES, UNCHANGED, save_tokens

NAMES = [*FAMILIES, "llama", "mixtral"]


def save_base(name):
    if name in FAMILIES:
        save_family("model", name)
    else:
        save_model("model", name, **{"router_aux_loss_coef": 0.0} if name == "mixtral" else {})


def save_adapter(**fields):
    """PEFT's own, with both factors random, on every linear layer of the blocks and the experts."""
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    linear = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head"
    ]
    experts = [
        name for name, weight in model.named_parameters() if weight.dim() == 3 and "experts" in name
    ]
    fields = {"target_modules": linear, "target_parameters": experts or None} | fields
    torch.manual_seed(2)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **fields)
    peft.get_peft_model(model, config).save_pretrained("adapter")


def adapted(model, folder):
    model = peft.PeftModel.from_pretrained(model, folder, is_trainable=True).double().eval()
    assert peft.get_peft_model_state_dict(model).keys() == factors_in(folder).keys()
    return model


def factors_in(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def gradients_in_pefts_names(before, *configs):
    """With so large an epsilon, AdamW's first step is 100 times the gradient."""
    descent = "optimizer { learning_rate: 1e14 epsilon: 1e12 weight_decay: 0 }"
    train("stepped", *configs, descent, ranks=2)
    trainer("export", "--out=stepped", "--to=after", "--adapter")
    return {key: (before[key] - after) / 100 for key, after in factors_in("after").items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_family_has_the_loss_and_gradients_of_peft_and_its_adapter_goes_both_ways(name):
    save_base(name)
    save_adapter()
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    with exact_model("model") as base:
        model = adapted(base, "adapter")
        logits, loss = model(batch).logits, loss_of(model, batch).item()

    mesh = "parallelism { tensor { degree: 2 } } optimizer { learning_rate: 0 }"
    configs = SAMPLES, "model { pretrained: 'adapter' }", ONE_STEP, FLOAT64, mesh
    train("out", *configs, ranks=2)
    assert column("out", "loss") == pytest.approx([loss], abs=1e-6)

    trainer("export", "--out=out", "--to=ours", "--adapter")
    with exact_model("model") as base:
        model = adapted(base, "ours")
        torch.testing.assert_close(model(batch).logits, logits, rtol=0, atol=1e-5)
        loss_of(model, batch).backward()
    factors = factors_in("ours")
    ours = gradients_in_pefts_names(factors, *configs)
    # A fused layer's B has zeros where one part's rows meet another part's columns.
    wanted = {
        key.replace(".default", ""): weight.grad
        for key, weight in model.named_parameters()
        if weight.requires_grad
    }
    errors = {key: relative_error(ours[key], g * factors[key].ne(0)) for key, g in wanted.items()}
    print(f"Largest error of a gradient: {max(errors.values()):.1e}")
    assert errors.keys() == ours.keys()
    assert {key: error for key, error in errors.items() if not error < 1e-5} == {}

    trainer("export", "--out=out", "--to=merged")
    with exact_model("merged") as merged:
        torch.testing.assert_close(merged(batch).logits, logits, rtol=1e-5, atol=1e-4)

    said = train("again", SAMPLES, "model { pretrained: 'ours' }", UNCHANGED, FLOAT64)
    assert column("again", "loss") == pytest.approx([loss], abs=1e-6)
    assert "rank: 3\n" in Path("again/config.textproto").read_text(), said


@pytest.mark.parametrize(
    "fields",
    [
        {"use_rslora": True, "target_modules": ["q_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"v_proj": 5, "up_proj": 2}, "alpha_pattern": {"layers.0.mlp.up_proj": 1}},
    ],
)
def test_pefts_other_ranks_and_scales_keep_their_meaning(fields):
    save_base("llama")
    save_adapter(**fields)
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    with exact_model("model") as base:
        loss = loss_of(adapted(base, "adapter"), batch).item()
    for out, lora in (("own", ""), ("wider", "lora { rank: 8 alpha: 3 }")):
        train(out, PRETRAINED, "init { from: 'adapter' }", lora, UNCHANGED, FLOAT64)
        assert column(out, "loss") == pytest.approx([loss], abs=1e-6)
    said = train("narrow", PRETRAINED, "init { from: 'adapter' } lora { rank: 2 }", status=2)
    assert "lora.rank is 2, but the adapter in adapter needs" in said


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_dora": True}, "use_dora is true"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_refused(fields, cause):
    save_base("llama")
    save_adapter(**fields)
    save_tokens()
    assert cause in train("out", SAMPLES, "model { pretrained: 'adapter' }", status=2)


@pytest.mark.parametrize("lora", ["lora { modules: '*.k_proj' }", ""])
def test_frozen_weights_are_exported_bit_for_bit_from_a_run_in_bfloat16(lora):
    save_base("phi3")
    save_tokens()
    frozen = "optimizer { groups { pattern: '*.k_proj.*' } groups { pattern: '*' frozen: true } }"
    narrow = "parallelism { data { param_dtype: BFLOAT16 } } steps: 2"
    train("out", PRETRAINED, narrow, lora or frozen, ranks=2)
    trainer("export", "--out=out", "--to=exported")
    base, exported = load_file("model/model.safetensors"), load_file("exported/model.safetensors")
    for name, weight in base.items():
        changed = weight.ne(exported[name]).reshape(len(weight), -1).any(1).nonzero().flatten()
        assert changed.tolist() == (list(range(32, 48)) if "qkv_proj" in name else []), name
    assert json.loads(Path("exported/config.json").read_text())["model_type"] == "phi3"


@pytest.mark.parametrize("name", NAMES)
def test_generation_takes_the_likeliest_tokens_of_transformers(name):
    """The tiny models have no tokenizer, so their tokens are bytes. The prompt is shorter than the
    windows and LongRoPE's original length, and the whole text is longer."""
    save_base(name)
    tokens = list(b"ABC")
    with exact_model("model") as model:
        for _ in range(12):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    config = f"--set=model {{ pretrained: 'model' }} {FLOAT64}"
    command = [RUNFILES / "trainer/trainer", "generate", "--prompt=ABC", "--max_tokens=12", config]
    assert list(subprocess.check_output(command, timeout=100)) == [*tokens[3:], ord("\n")]

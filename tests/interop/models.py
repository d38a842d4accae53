"""Tiny random models, and transformers as the oracle."""

import json
import logging
import logging.handlers
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

SIZES = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
# Tessera's defaults.
BETAS, EPSILON, WEIGHT_DECAY = (0.9, 0.95), 1e-8, 0.1


def save_model(folder, family="llama", dtype=torch.float32, shard_size="5GB", **fields):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Zero biases and flat attention would hide faults.
        weight.data += 0.2 * torch.randn_like(weight)
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer += 0.2 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)


def edit_config(folder, without=(), **keys):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | keys
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))


def load_model(folder, dtype=torch.float32):
    """It fails if transformers has anything to say."""
    said = logging.handlers.BufferingHandler(1000)
    transformers.logging.add_handler(said)
    transformers.logging.warning_once.cache_clear()
    with warnings.catch_warnings(action="error"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, experts_implementation="eager"
        )
    transformers.logging.remove_handler(said)
    assert [record.getMessage() for record in said.buffer] == []
    assert not any(report.values())
    return model


def loss_of(model, rows):
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def batches_of(tokens, length, size):
    return torch.as_tensor(tokens).long().unfold(0, length + 1, length).split(size)


def optimizer_for(model, rate):
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    vectors = [weight for weight in model.parameters() if weight.dim() == 1]
    groups = [
        {"params": matrices, "weight_decay": WEIGHT_DECAY},
        {"params": vectors, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=rate, betas=BETAS, eps=EPSILON)


def relative_error(values, wanted):
    return ((values.double() - wanted.double()).norm() / wanted.double().norm()).item()


# With this, the first moment after one step is the gradient, and safetensors' reader gets it whole.
ONE_STEP = """steps: 1 optimizer { beta1: 0 max_grad_norm: 0 }
    parallelism { fsdp { state_dict_type: 'full' } }"""


def gradients_of(out):
    """Those of a ONE_STEP run."""
    [path] = Path(out).glob("checkpoints/*/state.safetensors")
    prefix = "optimizer/exp_avg/"
    tensors = load_file(path)
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def largest_error(tensors, wanted):
    assert tensors.keys() == wanted.keys()
    return (
        torch.tensor([relative_error(tensors[name], wanted[name]) for name in wanted]).max().item()
    )

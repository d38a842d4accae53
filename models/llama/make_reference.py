"""Prints reference.json: the loss and gradients that transformers gives for two tiny Llamas.

"$(tools/build/install_env.sh tools/build/locks/peer.lock)/bin/python" \
    models/llama/make_reference.py > models/llama/reference.json
"""

import json
from typing import Any

import torch
import transformers

COMMON = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "intermediate_size": 7}
CASES: list[dict[str, Any]] = [
    {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "rms_norm_eps": 0.01,
        "rope_theta": 50.0,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "mlp_bias": True,
    },
    {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "mlp_bias": False,
    },
]


def reference(config: dict[str, Any]) -> dict[str, Any]:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).double()
    for name, weight in model.named_parameters():
        # llama_test.cc has the same formula.
        index = torch.arange(weight.numel(), dtype=torch.float64)
        weight.data = (torch.sin(index * index + sum(name.encode())) / 2).view(weight.shape)
    text = torch.randint(11, (2, 8), generator=torch.Generator().manual_seed(0))
    tokens, targets = text[:, :-1], text[:, 1:].clone()
    targets[0, 2] = -100
    loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten())
    loss.backward()
    gradients = {
        name: [round(value, 8) for value in weight.grad.flatten().tolist()]
        for name, weight in model.named_parameters()
    }
    return {
        "transformers": transformers.__version__,
        "config": config,
        "tokens": tokens.flatten().tolist(),
        "targets": targets.flatten().tolist(),
        "loss": loss.item(),
        "gradients": gradients,
    }


if __name__ == "__main__":
    print(json.dumps([reference(COMMON | case) for case in CASES], separators=(",", ":")))

"""Trains a model's folder with transformers, or its LoRA adapters with PEFT, and prints one JSON
line: the seconds and the loss of each step, and the peak memory."""

import argparse
import json
import resource
import time

import numpy as np
import peft
import torch
import transformers
from peer_tuning import choose_float32_matmul
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from workloads import DTYPES, FINE_TUNINGS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=FINE_TUNINGS)
    parser.add_argument("model")
    parser.add_argument("tokens")
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("mode", choices=("eager", "compiled"))
    args = parser.parse_args()
    choose_float32_matmul()
    workload = FINE_TUNINGS[args.workload]
    # As in transformers' Trainer, and in Tessera, the trained weights are float32, and frozen
    # weights and the matmuls have the compute dtype.
    base = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype if workload.lora else "float32", use_cache=False
    )
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = (peft.get_peft_model(base, adapters) if workload.lora else base).train()
    if args.mode == "compiled":
        # Inductor writes C++ for the delta rule's backward that does not compile.
        rule = qwen3_5.torch_chunk_gated_delta_rule
        qwen3_5.torch_chunk_gated_delta_rule = torch.compiler.disable(rule)
        for block in base.model.layers:
            block.compile()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    tokens = torch.as_tensor(np.load(args.tokens).astype(np.int64))
    seconds, losses = [], []
    for rows in tokens.unfold(0, workload.sequence + 1, workload.sequence).split(workload.batch):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bfloat16"):
            targets = rows[:, 1:].contiguous()
            loss = model(rows[:, :-1].contiguous(), labels=targets, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"seconds": seconds, "losses": losses, "peak_rss_bytes": peak}))


if __name__ == "__main__":
    main()

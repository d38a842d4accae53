"""Trains all weights of a model's folder with transformers, and prints one JSON line: the seconds
and the loss of each step, and the peak memory."""

import argparse
import json
import resource
import time

import numpy as np
import torch
import transformers
from workloads import DTYPES, HYBRID_LENGTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens")
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("mode", choices=("eager", "compiled"))
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, use_cache=False
    ).train()
    if args.mode == "compiled":
        for block in model.model.layers:
            block.compile()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    tokens = torch.as_tensor(np.load(args.tokens).astype(np.int64))
    seconds, losses = [], []
    for rows in tokens.unfold(0, HYBRID_LENGTH + 1, HYBRID_LENGTH).split(1):
        start = time.perf_counter()
        # As transformers' Trainer does, and as Tessera does: the master weights are float32.
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bfloat16"):
            targets = rows[:, 1:].contiguous()
            loss = model(rows[:, :-1].contiguous(), labels=targets, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"seconds": seconds, "losses": losses, "peak_rss_bytes": peak}))


if __name__ == "__main__":
    main()

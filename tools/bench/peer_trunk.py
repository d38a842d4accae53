"""Trains the Evoformer workload in PyTorch, and prints its step times and peak memory as JSON."""

import argparse
import copy
import json
import resource
import time

import torch
from peer_evoformer import Evoformer
from peer_tuning import choose_float32_matmul
from workloads import DTYPES, TRUNK_RESIDUES, TRUNK_SEQUENCES, TRUNK_STEPS, Trunk


def random_batch() -> dict[str, torch.Tensor]:
    shape = (1, TRUNK_SEQUENCES, TRUNK_RESIDUES)
    residues, hidden = torch.randint(20, shape), torch.rand(shape) < 0.15
    return {
        "msa": residues.masked_fill(hidden, 22),
        "deletions": torch.zeros_like(residues),
        "msa_mask": torch.ones_like(hidden),
        "msa_targets": residues.masked_fill(~hidden, -100),
        "distance_bins": torch.full((1, TRUNK_RESIDUES, TRUNK_RESIDUES), -100),
    }


def train(dtype: torch.dtype, compiled: bool, recompute: bool) -> list[float]:
    """As in Tessera, a copy computes in `dtype`. Autocast would keep the grids in float32."""
    master = Evoformer(Trunk(), recompute)
    model = master if dtype == torch.float32 else copy.deepcopy(master).to(dtype)
    if compiled:
        for block in model.evoformer.blocks:
            block.compile(fullgraph=True)
    pairs = [
        p for p in zip(master.parameters(), model.parameters(), strict=True) if p[0].requires_grad
    ]
    weights = [weight for weight, _ in pairs]
    optimizer = torch.optim.AdamW(weights, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    seconds = []
    for _ in range(TRUNK_STEPS):
        start = time.perf_counter()
        model(random_batch()).backward()
        for weight, working in pairs:
            weight.grad = None if working.grad is None else working.grad.float()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        for weight, working in pairs:
            working.detach().copy_(weight.detach())
            working.grad = None
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("mode", choices=("eager", "compiled"))
    parser.add_argument("threads", type=int)
    parser.add_argument("recompute", type=int, choices=(0, 1))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    choose_float32_matmul()
    seconds = train(getattr(torch, args.dtype), args.mode == "compiled", args.recompute)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"seconds": seconds, "peak_rss_bytes": peak}))


if __name__ == "__main__":
    main()

"""Trains a workload with PyTorch's own DDP, FSDP2 or tensor parallelism, under torchrun.

The first rank prints one JSON line: the seconds of each step, when the first ended, and the
largest rank's peak memory.
"""

import argparse
import json
import math
import resource
import time
from contextlib import nullcontext
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peer_llama import Llama, rope_tables
from peer_tuning import choose_float32_matmul
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from workloads import DTYPES, LAYOUTS, WORKLOADS, Workload, zipf_tokens


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh) -> None:
    """Shards weights Megatron-style, the residual stream by sequence and logits by vocabulary."""
    by_sequence = Shard(1)
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(
            input_layouts=Replicate(), output_layouts=by_sequence
        ),
        "model.norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=by_sequence, use_local_output=False),
    }
    for name, extra in (("self_attn", (None, None)), ("mlp", ())):
        plan[f"model.layers.*.{name}"] = tp.PrepareModuleInput(
            input_layouts=(by_sequence, *extra), desired_input_layouts=(Replicate(), *extra)
        )
    plan["model.layers.*.*layernorm"] = tp.SequenceParallel()
    for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = tp.ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = tp.RowwiseParallel(output_layouts=by_sequence)
    tp.parallelize_module(model, mesh, plan)


@torch.no_grad()
def initialise(model: Llama) -> None:
    """Gives every layout the same weights, holding one unsharded tensor at a time."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(0)
    for param in model.parameters():
        full = torch.ones(param.shape, device=param.device)
        if param.ndim > 1:
            full.normal_(std=0.02, generator=generator)
        if isinstance(param, DTensor):
            full = distribute_tensor(full, param.device_mesh, param.placements, src_data_rank=None)
        param.copy_(full)


def build(workload: Workload, layout: str, dtype: torch.dtype, compiled: bool) -> nn.Module:
    ranks = dist.get_world_size()
    shape = (1, ranks) if layout == "tp" else (ranks, 1)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    with torch.device("meta"):
        model = Llama(workload)
    if layout == "tp":
        apply_tensor_parallel(model, mesh["tp"])
    if compiled:
        for block in model.model.layers:
            block.compile(fullgraph=True)
    if layout != "ddp":
        param_dtype = None if dtype == torch.float32 else dtype
        policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32)
        common = {"mesh": mesh["dp"], "mp_policy": policy}
        for module in (model.model.embed_tokens, *model.model.layers):
            fully_shard(module, reshard_after_forward=True, **common)
        fully_shard([model.model.norm, model.lm_head], reshard_after_forward=False, **common)
        fully_shard(model, **common)
    model.to_empty(device="cpu")
    initialise(model)
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def train(
    workload: Workload, layout: str, dtype: torch.dtype, compiled: bool
) -> tuple[list[float], float]:
    """Returns the seconds of each step, and the time of day at which the first ended."""
    model = build(workload, layout, dtype, compiled)
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    rope = rope_tables(workload, dtype)
    loss_fn = torch.compile(cross_entropy) if compiled and layout != "tp" else cross_entropy
    shape = (workload.steps, workload.batch, workload.sequence + 1)
    batches = torch.tensor(zipf_tokens(workload.vocab, math.prod(shape))).long().view(shape)
    times = [time.perf_counter()]
    for tokens in batches:
        if layout != "tp":
            tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()]
        with tp.loss_parallel() if layout == "tp" else nullcontext():
            with torch.autocast(
                "cpu", torch.bfloat16, enabled=dtype == torch.bfloat16 and layout == "ddp"
            ):
                loss = loss_fn(model(tokens[:, :-1].contiguous(), *rope), tokens[:, 1:])
            loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return [end - start for start, end in pairwise(times)], time.time() - (
        time.perf_counter() - times[1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("mode", choices=("eager", "compiled"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    choose_float32_matmul()
    dist.init_process_group("gloo")
    workload, dtype = WORKLOADS[args.workload], getattr(torch, args.dtype)
    seconds, first = train(workload, args.layout, dtype, args.mode == "compiled")
    most = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        peaks = {"peak_rss_bytes": most.item()}
        print(json.dumps({"seconds": seconds, "first_step_end": first, "bytes": peaks}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Training runs on H100s that other trainers published, each as the nearest Tessera config.

A comment that starts with "Assumed" marks a setting that the source does not state.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    name: str
    source: str
    gpus: int
    tokens_per_second: int  # Of one GPU.
    config: str
    hardware: str = ""  # An overlay on configs/hardware/h100.textproto.
    balanced_experts: bool = False
    differs: str = ""  # What their run does that the plan of `config` does not.


LLAMA3 = "kv_heads: 8 vocab_size: 128256 rope_theta: 500000"
LLAMA3_8B = f"dim: 4096 layers: 32 heads: 32 ffn_dim: 14336 {LLAMA3}"
LLAMA3_70B = f"dim: 8192 layers: 80 heads: 64 ffn_dim: 28672 {LLAMA3}"
LLAMA3_405B = f"dim: 16384 layers: 126 heads: 128 ffn_dim: 53248 {LLAMA3}"

QWEN3_30B_A3B = """dim: 2048 layers: 48 heads: 32 kv_heads: 4 head_dim: 128 vocab_size: 151936
    qk_norm: PER_HEAD norm_epsilon: 1e-6 rope_theta: 1000000
    moe { experts: 128 top_k: 8 expert_dim: 768 }"""

# llmq gives every size this vocabulary. The released 7B has 152,064 tokens.
QWEN25 = "layers: 28 vocab_size: 151936 qkv_bias: true norm_epsilon: 1e-6 rope_theta: 1000000"
QWEN25_1_5B = f"dim: 1536 heads: 12 kv_heads: 2 ffn_dim: 8960 tie_embeddings: true {QWEN25}"
QWEN25_7B = f"dim: 3584 heads: 28 kv_heads: 4 ffn_dim: 18944 {QWEN25}"

# OLMo-core pads the 100,278 tokens to a multiple of 128.
OLMO3 = """vocab_size: 100352 qk_norm: WHOLE norm_placement: AFTER norm_epsilon: 1e-6
    rope_theta: 500000 sliding_window: 4096 layer_overrides { every: 4 sliding_window: 0 }"""
OLMO3_7B = f"dim: 4096 layers: 32 heads: 32 ffn_dim: 11008 {OLMO3}"
OLMO3_32B = f"dim: 5120 layers: 64 heads: 40 kv_heads: 8 ffn_dim: 27648 {OLMO3}"

# With these, the four sizes have exactly the published numbers of parameters.
MPT = """vocab_size: 50368 learned_positions: 2048 tie_embeddings: true norm: LAYER
    gated_mlp: false activation: GELU attention_bias: true mlp_bias: true"""
MPT_7B = f"dim: 4096 layers: 32 heads: 32 {MPT}"
MPT_13B = f"dim: 5120 layers: 40 heads: 40 {MPT}"
MPT_30B = f"dim: 7168 layers: 48 heads: 56 {MPT}"
MPT_70B = f"dim: 8192 layers: 80 heads: 64 {MPT}"

FLOAT32_REDUCE = "data { param_dtype: BFLOAT16 reduce_dtype: FLOAT32 }"
BFLOAT16_REDUCE = "data { param_dtype: BFLOAT16 reduce_dtype: BFLOAT16 }"
FP8 = "fp8 { enabled: true }"
FULL_RECOMPUTE = "recompute { every: 1 }"
SELECTIVE_RECOMPUTE = "recompute { every: 1 selective: true }"


def _config(
    shape: str, *, length: int, batch: int, micro_batch: int, parallelism: str, rest: str = ""
) -> str:
    return f"""model {{ llama {{ {shape} }} }}
data {{ sequence_length: {length} global_batch_size: {batch} micro_batch_size: {micro_batch} }}
parallelism {{ {parallelism} }}
{rest}
"""


TORCHTITAN = "pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md"
# For a trainer that does not use cuDNN's attention: the plan then takes FlashAttention-2's rate.
FLASH_2 = "bfloat16 { cudnn_attention_share: 0.28 }"
TORCHTITAN_CARDS = f"""power_limit_watts: 500 memory_bytes_per_second: 2.4e12 memory_bytes: 96e9
    {FLASH_2}"""


def _torchtitan_8b(name: str, tokens_per_second: int, *, fp8: bool, differs: str) -> Run:
    # Assumed: the preset's length and selection by op, and for fp8 the 405B preset's 8-bit gathers.
    gathers = " fsdp { te_shard_fp8_weight: true }" if fp8 else ""
    return Run(
        name=f"torchtitan Llama 3.1 8B, {name}",
        source=TORCHTITAN,
        gpus=8,
        tokens_per_second=tokens_per_second,
        config=_config(
            LLAMA3_8B,
            length=8192,
            batch=16,
            micro_batch=2,
            parallelism=FLOAT32_REDUCE + gathers,
            rest=f"{SELECTIVE_RECOMPUTE} {FP8 if fp8 else ''}",
        ),
        hardware=TORCHTITAN_CARDS,
        differs=differs,
    )


def _torchtitan_405b(name: str, tokens_per_second: int, *, schedule: str, chunks: int) -> Run:
    # Assumed: that version's defaults of 8 micro-batches, 2 chunks a rank if interleaved, and a
    # first and a last chunk that are one block short.
    blocks = 128 // chunks
    cuts = " ".join(f'split_before: "model.layers.{i * blocks - 1}"' for i in range(1, chunks))
    return Run(
        name=f"torchtitan Llama 3.1 405B, {name}",
        source=TORCHTITAN,
        gpus=512,
        tokens_per_second=tokens_per_second,
        config=_config(
            LLAMA3_405B,
            length=8192,
            batch=256,
            micro_batch=4,
            parallelism=f"""{FLOAT32_REDUCE}
                fsdp {{ sharding_strategy: SHARD_GRAD_OP te_shard_fp8_weight: true }}
                tensor {{ degree: 8 enable_async: true }}
                pipeline {{ degree: 8 schedule: {schedule} reduce_once: true {cuts} }}""",
            rest=f"{FULL_RECOMPUTE} {FP8}",
        ),
        hardware=TORCHTITAN_CARDS,
        differs="It uses compiled blocks and PyTorch's default attention, probably "
        "FlashAttention-2. Its number of micro-batches is not published.",
    )


def _mpt(
    name: str,
    shape: str,
    tokens_per_second: int,
    *,
    gpus: int,
    batch: int,
    micro_batch: int,
    recompute: bool,
) -> Run:
    # The results say DEFAULT, though the script that launches them defaults to PURE.
    return Run(
        name=f"LLM Foundry MPT {name}",
        source="mosaicml/llm-foundry, scripts/train/benchmarking/README.md",
        gpus=gpus,
        tokens_per_second=tokens_per_second,
        config=_config(
            shape,
            length=2048,
            batch=batch,
            micro_batch=micro_batch,
            parallelism="""fsdp {
                sharding_strategy: FULL_SHARD mixed_precision: DEFAULT
                forward_prefetch: false backward_prefetch: BACKWARD_POST
                activation_checkpointing_reentrant: false }""",
            rest=FULL_RECOMPUTE if recompute else "",
        ),
        hardware=FLASH_2,
        differs="It runs PyTorch 2.1 without compilation, so little but the loss is fused. Its "
        "attention is probably a Triton FlashAttention from 2023, and not cuDNN.",
    )


def _llmq(name: str, shape: str, tokens_per_second: int, *, micro_batch: int, differs: str) -> Run:
    return Run(
        name=f"llmq Qwen2.5 {name}",
        source="IST-DASLab/llmq, benchmarks/H100x1.md",
        gpus=1,
        tokens_per_second=tokens_per_second,
        config=_config(
            shape,
            length=1024,
            batch=512,
            micro_batch=micro_batch,
            parallelism=f"{BFLOAT16_REDUCE} fsdp {{ keep_low_precision_grads: true }}",
            rest="optimizer { state_dtype: BFLOAT16 }",
        ),
        differs=differs,
    )


MEGATRON_BRIDGE = "NVIDIA-NeMo/Megatron-Bridge, docs/performance-summary-archive.md (25.11)"
OLMO_CORE = "arXiv 2512.13961, and allenai/OLMo-core, src/scripts/official/OLMo3"
OLMO3_TRAINING = "loss { z_loss_weight: 1e-5 } optimizer { skip_spikes {} }"

RUNS: list[Run] = [
    _torchtitan_8b(
        "eager",
        5762,
        fp8=False,
        differs="Its norms, RoPE, SwiGLU and loss are unfused, and its attention is probably "
        "FlashAttention-2. Its recomputation repeats every second matmul, but not attention.",
    ),
    _torchtitan_8b(
        "compiled",
        6667,
        fp8=False,
        differs="Its loss is unfused, and its attention is probably FlashAttention-2. Its "
        "recomputation repeats every second matmul, but not attention.",
    ),
    _torchtitan_8b(
        "compiled, fp8",
        8532,
        fp8=True,
        differs="Its loss is unfused, and its attention is probably FlashAttention-2. Its "
        "recomputation keeps attention's result, but has no rule that keeps an fp8 matmul's.",
    ),
    _torchtitan_405b("1F1B", 100, schedule="ONE_F_ONE_B", chunks=8),
    _torchtitan_405b("interleaved", 128, schedule="INTERLEAVED_1F1B", chunks=16),
    # This follows the results, which say FSDP. The preset of v0.2.0 has none, and recomputes 5
    # blocks. Assumed: no recomputation.
    Run(
        name="Megatron-Bridge Llama 3 8B, fp8",
        source=MEGATRON_BRIDGE,
        gpus=8,
        tokens_per_second=14451,
        config=_config(
            LLAMA3_8B,
            length=8192,
            batch=128,
            micro_batch=1,
            parallelism=f"{BFLOAT16_REDUCE} fsdp {{ te_shard_fp8_weight: true }}",
            rest=FP8,
        ),
        differs="It uses Transformer Engine's kernels, and its FSDP communicates through buffers "
        "that are registered with NCCL.",
    ),
    Run(
        name="Megatron-Bridge Llama 3 70B, fp8",
        source=MEGATRON_BRIDGE,
        gpus=64,
        tokens_per_second=1602,
        config=_config(
            LLAMA3_70B,
            length=8192,
            batch=128,
            micro_batch=1,
            parallelism=f"""{BFLOAT16_REDUCE}
                fsdp {{ sharding_strategy: SHARD_GRAD_OP te_shard_fp8_weight: true }}
                tensor {{ degree: 4 enable_async: true }}
                pipeline {{ degree: 8 schedule: INTERLEAVED_1F1B chunks_per_rank: 5
                    reduce_once: true }}""",
            rest=FP8,
        ),
        differs="Its two data-parallel ranks shard only the optimizer's state. Transformer Engine "
        "overlaps its tensor-parallel collectives, with settings tuned for this shape.",
    ),
    # Assumed: bfloat16 moments, as it gives torch.optim.Adam a bfloat16 model.
    Run(
        name="Automodel Qwen3-30B-A3B",
        source="NVIDIA-NeMo/Automodel, docs/performance-summary.mdx and "
        "examples/llm_benchmark/qwen/qwen3_moe_30b_te_deepep.yaml",
        gpus=8,
        tokens_per_second=12040,
        config=_config(
            QWEN3_30B_A3B,
            length=4096,
            batch=512,
            micro_batch=4,
            parallelism=f"""{FLOAT32_REDUCE} fsdp {{ sharding_strategy: SHARD_GRAD_OP }}
                expert {{ degree: 8 }}""",
            rest=f"{FULL_RECOMPUTE} optimizer {{ state_dtype: BFLOAT16 max_grad_norm: 0 }}",
        ),
        balanced_experts=True,
        differs="It exchanges tokens with DeepEP, and a stand-in for the router spreads them "
        "evenly. It appears to keep no float32 master weights.",
    ),
    # The script allows micro-batches of 2, but 512 GPUs get only one sample each.
    Run(
        name="OLMo 3 7B",
        source=f"{OLMO_CORE}/OLMo-3-1025-7B-pretrain-1.py",
        gpus=512,
        tokens_per_second=7700,
        config=_config(
            OLMO3_7B,
            length=8192,
            batch=512,
            micro_batch=1,
            parallelism="""
                data { name: HSDP shard_degree: 8 param_dtype: BFLOAT16 reduce_dtype: FLOAT32 }
                fsdp { auto_wrap: false wrap: "model.layers.*" }""",
            rest=OLMO3_TRAINING,
        ),
        hardware=FLASH_2,
        differs="It uses compiled blocks, and FlashAttention-2 in all layers.",
    ),
    # Assumed: every second block stands in for a budget of half the activations.
    Run(
        name="OLMo 3 32B",
        source=f"{OLMO_CORE}/OLMo-3-1025-32B-pretrain.py",
        gpus=1024,
        tokens_per_second=1960,
        config=_config(
            OLMO3_32B,
            length=8192,
            batch=1024,
            micro_batch=1,
            parallelism="""
                data { name: HSDP shard_degree: 64 param_dtype: BFLOAT16 reduce_dtype: FLOAT32 }""",
            rest=f"{OLMO3_TRAINING} recompute {{ every: 2 }}",
        ),
        hardware=FLASH_2,
        differs="It uses FlashAttention-2 in all layers. Its compiler halves the activations by "
        "repeating the cheapest ops, which costs less than repeating every second block.",
    ),
    _mpt("7B", MPT_7B, 10643, gpus=8, batch=48, micro_batch=6, recompute=False),
    _mpt("13B", MPT_13B, 4800, gpus=64, batch=128, micro_batch=2, recompute=False),
    _mpt("30B", MPT_30B, 2308, gpus=32, batch=1344, micro_batch=14, recompute=True),
    _mpt("70B", MPT_70B, 1039, gpus=64, batch=2048, micro_batch=8, recompute=True),
    _llmq(
        "1.5B",
        QWEN25_1_5B,
        59000,
        micro_batch=32,
        differs="Its master weights are bfloat16, and it replays its own fused kernels and cuDNN's "
        "attention as CUDA graphs.",
    ),
    _llmq(
        "7B",
        QWEN25_7B,
        14000,
        micro_batch=4,
        differs="Its master weights are bfloat16, which lets it fit in 80 GB. It replays its own "
        "fused kernels and cuDNN's attention as CUDA graphs.",
    ),
]

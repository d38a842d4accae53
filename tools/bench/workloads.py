"""What the benchmark trains."""

from dataclasses import asdict, dataclass

import numpy as np

LAYOUTS = ("ddp", "fsdp", "tp")
DTYPES = ("bfloat16", "float32")
WARM_UP_STEPS = 2


def zipf_tokens(vocabulary: int, count: int) -> np.ndarray:
    """Ids over the whole vocabulary, with the frequencies that they have in text."""
    odds = 1 / np.arange(1, vocabulary + 1)
    return np.random.default_rng(1).choice(vocabulary, count, p=odds / odds.sum()).astype(np.uint16)


@dataclass(frozen=True)
class Workload:
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    sequence: int
    batch: int  # Of the whole job.
    steps: int  # In one run, with the warm-up.
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads


WORKLOADS = {
    "small": Workload(256, 4, 8, 4, ffn=768, vocab=256, sequence=128, batch=8, steps=22),
    "medium": Workload(768, 8, 12, 4, ffn=2048, vocab=32000, sequence=256, batch=4, steps=7),
    # Two more shapes, for checking `plan`.
    "long": Workload(384, 3, 6, 6, ffn=1024, vocab=4096, sequence=1024, batch=2, steps=7),
    "wide": Workload(1536, 2, 12, 2, ffn=4096, vocab=512, sequence=64, batch=6, steps=7),
}


@dataclass(frozen=True)
class Trunk:
    """The fields of the trainer's model.evoformer, by default one block at AlphaFold2's widths."""

    blocks: int = 1
    msa_dim: int = 256
    pair_dim: int = 128
    single_dim: int = 384
    msa_heads: int = 8
    msa_head_dim: int = 32
    pair_heads: int = 4
    pair_head_dim: int = 32
    multiplication_dim: int = 128
    outer_product_dim: int = 32
    transition_factor: int = 4

    def config(self) -> str:
        fields = " ".join(f"{name}: {size}" for name, size in asdict(self).items())
        return f"model {{ evoformer {{ {fields} }} }}"


@dataclass(frozen=True)
class FineTuning:
    sequence: int
    batch: int
    lora: bool
    steps: int = WARM_UP_STEPS + 3


FINE_TUNINGS = {"lora": FineTuning(1024, 2, lora=True), "hybrid": FineTuning(2048, 1, lora=False)}

# The widths of a small Qwen3.5, as keys of its config.json.
HYBRID = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 4096,
}

TRUNK_SEQUENCES, TRUNK_RESIDUES, TRUNK_STEPS = 64, 128, 6

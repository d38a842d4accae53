"""A tiny model of each family, with every weight random and sizes that do not divide."""

import contextlib

import torch
import transformers
from models import edit_config, save_model
from torch.overrides import TorchFunctionMode

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 7,
    "q_lora_rank": 9,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 11,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
}
HYBRID = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
SHARED = EXPERTS | {"moe_intermediate_size": 11, "shared_expert_intermediate_size": 13}
LONG_ROPE = {
    "short_factor": [1.0, 1.3],
    "long_factor": [2.0, 5.0],
}

# The fields to save a model with, and then what to change in its config.json. The text before a
# slash is the model_type.
FAMILIES = {
    "qwen3": ({"head_dim": 10, "rope_parameters": YARN | {"rope_theta": 100.0}}, {}),
    "qwen3/windows": (
        {"head_dim": 8, "attention_bias": True, "num_key_value_heads": 1},
        {
            "without": ["layer_types"],
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 1,
        },
    ),
    "qwen3_moe": (
        EXPERTS | {"moe_intermediate_size": 11, "mlp_only_layers": [0], "norm_topk_prob": True},
        {},
    ),
    "olmo2": ({"num_key_value_heads": 1, "attention_bias": True}, {}),
    "olmo3": (
        MIXED,
        {
            "without": ["rope_parameters"],
            "rope_theta": 100,
            "rope_scaling": YARN | {"attention_factor": 1.3},
        },
    ),
    "olmoe": (EXPERTS | {"clip_qkv": 1.2}, {}),
    "gemma3_text": (
        MIXED | {"head_dim": 10, "query_pre_attn_scalar": 7, "pad_token_id": 3},
        {
            "without": ["rope_parameters", "layer_types"],
            "sliding_window_pattern": 2,
            "rope_theta": 300,
            "rope_local_base_freq": 20,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "phi3": (
        {"hidden_size": 32, "sliding_window": 9},
        {
            "without": ["rope_parameters"],
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 8,
            "rope_scaling": LONG_ROPE | {"type": "longrope"},
            "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
        },
    ),
    "smollm3": ({"no_rope_layer_interval": 2, "hidden_act": "gelu"}, {}),
    "granite": (
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.4,
            "logits_scaling": 6.0,
        },
        {},
    ),
    "deepseek_v3": (
        LATENT
        | {"rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.7}},
        {},
    ),
    "deepseek_v3/lite": (
        LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"n_shared_experts": 2, "attention_bias": True, "v_head_dim": 12},
        {},
    ),
    "gpt_oss": (
        {"head_dim": 10, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 5}
        | {"rope_parameters": YARN | {"rope_theta": 100.0, "truncate": False}}
        | {"initializer_range": 0.8},  # So that some inputs of the experts are clamped.
        {},
    ),
    "gpt2": ({"n_inner": 37, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, {}),
    "qwen3_next": (
        HYBRID | SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
        {"without": ["layer_types"], "full_attention_interval": 2},
    ),
    "qwen3_5_text": (HYBRID | {"linear_conv_kernel_dim": 3, "partial_rotary_factor": 0.5}, {}),
    "qwen3_5_moe_text": (HYBRID | SHARED | {"linear_num_key_heads": 6}, {}),
}
HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]


def save_family(folder, name):
    fields, edits = FAMILIES[name]
    ids = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    save_model(folder, name.split("/")[0], **ids | fields)
    edit_config(folder, **edits)


class NoFloat32(TorchFunctionMode):
    """transformers casts to float32 in its norms, RoPE and softmaxes. This makes those float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        if function is torch.Tensor.view:  # safetensors views its bytes as float32.
            return function(*args, **kwargs or {})
        if function is torch.Tensor.float:
            function = torch.Tensor.double
        return function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


@contextlib.contextmanager
def exact_model(folder):
    """Within the context, the model computes in float64 throughout."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager"
    )
    with NoFloat32():
        if hasattr(model.base_model, "rotary_emb"):
            model.base_model.rotary_emb = type(model.base_model.rotary_emb)(model.config)
        if hasattr(model.get_input_embeddings(), "embed_scale"):
            table = model.get_input_embeddings()
            table.embed_scale = torch.tensor(table.scalar_embed_scale, dtype=torch.float64)
        yield model

"""Reads an AlphaFold's sizes from the shapes of its weights, under the names of OpenFold 1 or 2."""

import re
from collections.abc import Mapping, Sequence
from typing import Any


def config_of(shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """A model folder's config.json. What no shape tells, such as `recycles`, keeps its default."""

    def shape(pattern: str) -> Sequence[int]:
        for name, found in shapes.items():
            if re.search(rf"(^|\.){pattern}\.weight$", name):
                return found
        raise ValueError(
            "it is not the whole of AlphaFold2 for one chain. To take the weights that it has, "
            "give a target that ends with .safetensors."
        )

    def blocks(stack: str) -> int:
        matches = (re.search(rf"{stack}\.blocks\.(\d+)\.", name) for name in shapes)
        return len({match[1] for match in matches if match})

    def attention(stack: str, module: str, bias: str) -> dict[str, int]:
        heads = shape(f"{stack}.*{module}.{bias}")[0]
        width, dim = shape(f"{stack}.*{module}.mha.linear_q")
        return {"blocks": blocks(stack), "dim": dim, "heads": heads, "head_dim": width // heads}

    def factor(stack: str) -> int:
        hidden, dim = shape(f"{stack}.*pair_transition.linear_1")
        return hidden // dim

    msa = attention("evoformer", "msa_att_row", "linear_z")
    pair = attention("evoformer", "tri_att_start", "linear")
    heads = shape("ipa.linear_b")[0]
    points, all_points = (
        shape(f"ipa.linear_{kind}_points(.linear)?")[0] // (3 * heads) for kind in ("q", "kv")
    )
    config: dict[str, Any] = {
        "@type": "tessera.config.AlphaFold",
        "evoformer": {
            "blocks": msa["blocks"],
            **{f"msa_{size}": msa[size] for size in ("dim", "heads", "head_dim")},
            **{f"pair_{size}": pair[size] for size in ("dim", "heads", "head_dim")},
            "single_dim": shape("evoformer.linear")[0],
            "multiplication_dim": shape("evoformer.*tri_mul_out.linear_a_p")[0],
            "outer_product_dim": shape("evoformer.*outer_product_mean.linear_1")[0],
            "transition_factor": factor("evoformer"),
        },
        "extra_msa": {"blocks": 0},
        "template_stack": {"blocks": 0},
        "structure": {
            "heads": heads,
            "head_dim": shape("ipa.linear_q")[0] // heads,
            "query_points": points,
            "value_points": all_points - points,
            "angle_dim": shape("angle_resnet.linear_in")[0],
        },
        "plddt_dim": shape("plddt.linear_1")[0],
    }
    if blocks("extra_msa_stack"):
        config["extra_msa"] = attention("extra_msa_stack", "msa_att_row", "linear_z")
    if blocks("template_pair_stack"):
        config["template_stack"] = attention("template_pair_stack", "tri_att_start", "linear")
        config["template_stack"]["transition_factor"] = factor("template_pair_stack")
    if not any("aux_heads.tm." in name for name in shapes):
        config["aligned_error_weight"] = 0
    return config

"""Gives the arrays of DeepMind's AlphaFold the names and shapes that OpenFold has for them."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Scopes = dict[str, str]  # From a Haiku scope, or one array's path, to a PyTorch module.

PREFIX = "alphafold/alphafold_iteration/"


def under(scope: str, module: str, children: Scopes) -> Scopes:
    return {f"{scope}/{key}": f"{module}.{value}" for key, value in children.items()}


def attention(scope: str, module: str) -> Scopes:
    kinds = ("query", "key", "value", "gating", "output")
    return under(scope, module, {f"/{kind}": f"linear_{kind[0]}" for kind in kinds})


def multiplication(left: str, right: str) -> Scopes:
    return {
        "layer_norm_input": "layer_norm_in",
        "center_layer_norm": "layer_norm_out",
        "left_projection": f"linear_{left}_p",
        "left_gate": f"linear_{left}_g",
        "right_projection": f"linear_{right}_p",
        "right_gate": f"linear_{right}_g",
        "output_projection": "linear_z",
        "gating_linear": "linear_g",
    }


MHA = attention("attention", "mha")
TRANSITION = {
    "input_layer_norm": "layer_norm",
    "transition1": "linear_1",
    "transition2": "linear_2",
}
TRIANGLE = {"query_norm": "layer_norm", "/feat_2d": "linear", **MHA}
PAIR_STACK = {
    **under("triangle_multiplication_outgoing", "tri_mul_out", multiplication("a", "b")),
    # DeepMind's einsum for incoming edges takes its operands the other way round.
    **under("triangle_multiplication_incoming", "tri_mul_in", multiplication("b", "a")),
    **under("triangle_attention_starting_node", "tri_att_start", TRIANGLE),
    **under("triangle_attention_ending_node", "tri_att_end", TRIANGLE),
    **under("pair_transition", "pair_transition", TRANSITION),
}
BLOCK = {
    **under(
        "msa_row_attention_with_pair_bias",
        "msa_att_row",
        {
            "query_norm": "layer_norm_m",
            "feat_2d_norm": "layer_norm_z",
            "/feat_2d": "linear_z",
            **MHA,
        },
    ),
    **under("msa_column_attention", "msa_att_col._msa_att", {"query_norm": "layer_norm_m", **MHA}),
    **under(
        "msa_column_global_attention",
        "msa_att_col",
        {"query_norm": "layer_norm_m", **attention("attention", "global_attention")},
    ),
    **under("msa_transition", "msa_transition", TRANSITION),
    **under(
        "outer_product_mean",
        "outer_product_mean",
        {
            "layer_norm_input": "layer_norm",
            "left_projection": "linear_1",
            "right_projection": "linear_2",
            "/output": "linear_out",
        },
    ),
    **{scope: f"pair_stack.{module}" for scope, module in PAIR_STACK.items()},
}
# "{}" marks arrays whose first dimension runs over the blocks.
TEMPLATES = {
    "single_template_embedding/embedding2d": "template_pair_embedder.linear",
    "single_template_embedding/output_layer_norm": "template_pair_stack.layer_norm",
    **under(
        "single_template_embedding/template_pair_stack/__layer_stack_no_state",
        "template_pair_stack.blocks.{}",
        PAIR_STACK,
    ),
    **attention("attention", "template_pointwise_att.mha"),
}
TRUNK = {
    "preprocess_1d": "input_embedder.linear_tf_m",
    "preprocess_msa": "input_embedder.linear_msa_m",
    "left_single": "input_embedder.linear_tf_z_i",
    "right_single": "input_embedder.linear_tf_z_j",
    "pair_activiations": "input_embedder.linear_relpos",
    "prev_pos_linear": "recycling_embedder.linear",
    "prev_msa_first_row_norm": "recycling_embedder.layer_norm_m",
    "prev_pair_norm": "recycling_embedder.layer_norm_z",
    "template_single_embedding": "template_embedder.template_single_embedder.linear_1",
    "template_projection": "template_embedder.template_single_embedder.linear_2",
    **under("template_embedding", "template_embedder", TEMPLATES),
    "extra_msa_activations": "extra_msa_embedder.linear",
    **under("extra_msa_stack", "extra_msa_stack.blocks.{}", BLOCK),
    **under("evoformer_iteration", "evoformer.blocks.{}", BLOCK),
    "single_activations": "evoformer.linear",
}
POINT_ATTENTION = {
    "q_scalar": "linear_q",
    "kv_scalar": "linear_kv",
    "q_point_local": "linear_q_points.linear",
    "kv_point_local": "linear_kv_points.linear",
    "attention_2d": "linear_b",
    "output_projection": "linear_out",
    "/trainable_point": "head_weights",
}
ANGLES = {
    "input_projection": "linear_in",
    "input_projection_1": "linear_initial",
    "resblock1": "layers.0.linear_1",
    "resblock2": "layers.0.linear_2",
    "resblock1_1": "layers.1.linear_1",
    "resblock2_1": "layers.1.linear_2",
    "unnormalized_angles": "linear_out",
}
FOLDING = {
    **under("invariant_point_attention", "ipa", POINT_ATTENTION),
    "attention_layer_norm": "layer_norm_ipa",
    "transition": "transition.layers.0.linear_1",
    "transition_1": "transition.layers.0.linear_2",
    "transition_2": "transition.layers.0.linear_3",
    "transition_layer_norm": "transition.layer_norm",
    "affine_update": "bb_update.linear",
    **under("rigid_sidechain", "angle_resnet", ANGLES),
}
MODULES = {
    **{f"evoformer/{scope}": module for scope, module in TRUNK.items()},
    "structure_module/single_layer_norm": "structure_module.layer_norm_s",
    "structure_module/pair_layer_norm": "structure_module.layer_norm_z",
    "structure_module/initial_projection": "structure_module.linear_in",
    **under("structure_module/fold_iteration", "structure_module", FOLDING),
    "predicted_lddt_head/input_layer_norm": "aux_heads.plddt.layer_norm",
    "predicted_lddt_head/act_0": "aux_heads.plddt.linear_1",
    "predicted_lddt_head/act_1": "aux_heads.plddt.linear_2",
    "predicted_lddt_head/logits": "aux_heads.plddt.linear_3",
    "distogram_head/half_logits": "aux_heads.distogram.linear",
    "masked_msa_head/logits": "aux_heads.masked_msa.linear",
    "experimentally_resolved_head/logits": "aux_heads.experimentally_resolved.linear",
    "predicted_aligned_error_head/logits": "aux_heads.tm.linear",
}


def translate(path: str, array: Array) -> Iterator[tuple[str, Array]]:
    scope, _, leaf = path.partition("//")
    stem, _, kind = leaf.rpartition("_")
    module = MODULES.get(f"{scope}//{stem}" if stem else scope)
    if module is None:
        raise ValueError(f"{path} is no part of AlphaFold2 for one chain, such as model_1_ptm.")
    for index, part in enumerate(array if "{}" in module else [array]):
        name = module.format(index)
        if stem == "trainable_point":
            yield name, part
        elif kind in ("b", "bias", "offset"):
            yield f"{name}.bias", part.reshape(-1)
        elif kind == "scale":
            yield f"{name}.weight", part
        elif stem == "output":
            yield f"{name}.weight", part.reshape(-1, part.shape[-1]).T
        else:
            yield f"{name}.weight", part.reshape(part.shape[0], -1).T


def to_openfold(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The keys of `arrays` are SCOPE//NAME, as in an .npz file of parameters."""
    return {
        name: np.ascontiguousarray(part)
        for path, array in arrays.items()
        for name, part in translate(path.removeprefix(PREFIX), array)
    }

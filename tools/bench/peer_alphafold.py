"""DeepMind's AlphaFold in JAX, set up for training: its features, targets and loss.

It is the oracle of tests/references and the peer of the benchmark. As a program, it times steps:

    peer_alphafold.py MODEL_JSON SAMPLE_JSON ALIGNMENT STRUCTURE STEPS RECOMPUTE
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from alphafold.common import residue_constants
from alphafold.data import mmcif_parsing, parsers, pipeline, templates
from alphafold.model import all_atom, config, folding, modules, quat_affine
from alphafold.model.tf import data_transforms, input_pipeline, proteins_dataset

Features = dict[str, Any]


def config_of(model: dict[str, Any], sample: dict[str, int]) -> Any:
    """`model` has the fields of model.alphafold, and `sample` those of data.alignments."""
    whole = config.model_config("model_1_ptm")
    whole.model.global_config.update(bfloat16=False, zero_init=False)
    trunk, sizes = whole.model.embeddings_and_evoformer, model["evoformer"]
    trunk.update(
        evoformer_num_block=sizes["blocks"],
        msa_channel=sizes["msa_dim"],
        pair_channel=sizes["pair_dim"],
        seq_channel=sizes["single_dim"],
        extra_msa_stack_num_block=model["extra_msa"]["blocks"],
        extra_msa_channel=model["extra_msa"]["dim"],
    )
    block = trunk.evoformer
    block.msa_row_attention_with_pair_bias.num_head = sizes["msa_heads"]
    block.msa_column_attention.num_head = sizes["msa_heads"]
    block.msa_transition.num_intermediate_factor = sizes["transition_factor"]
    block.outer_product_mean.num_outer_channel = sizes["outer_product_dim"]
    stack, of_templates = trunk.template.template_pair_stack, model["template_stack"]
    stack.num_block = of_templates["blocks"]
    for pair, heads, hidden, factor in (
        (block, sizes["pair_heads"], sizes["multiplication_dim"], sizes["transition_factor"]),
        (stack, of_templates["heads"], of_templates["dim"], of_templates["transition_factor"]),
    ):
        pair.triangle_attention_starting_node.num_head = heads
        pair.triangle_attention_ending_node.num_head = heads
        pair.pair_transition.num_intermediate_factor = factor
        for part in (pair.triangle_multiplication_outgoing, pair.triangle_multiplication_incoming):
            part.update(num_intermediate_channel=hidden, fuse_projection_weights=False)
    for part in (
        stack.triangle_attention_starting_node,
        stack.triangle_attention_ending_node,
        trunk.template.attention,
    ):
        width = of_templates["dim"]
        part.update(num_head=of_templates["heads"], key_dim=width, value_dim=width)
    head, sizes = whole.model.heads.structure_module, model["structure"]
    head.update(
        num_channel=trunk.seq_channel,
        num_layer=sizes["layers"],
        num_head=sizes["heads"],
        num_scalar_qk=sizes["head_dim"],
        num_scalar_v=sizes["head_dim"],
        num_point_qk=sizes["query_points"],
        num_point_v=sizes["value_points"],
        structural_violation_loss_weight=float(model["violation_weight"]),
        compute_in_graph_metrics=False,
    )
    head.sidechain.num_channel = sizes["angle_dim"]
    whole.model.heads.predicted_lddt.num_channels = model["plddt_dim"]
    whole.data.common.update(
        max_extra_msa=sample["extra_sequences"], reduce_msa_clusters_by_max_templates=False
    )
    with whole.data.unlocked():
        whole.data.eval.update(
            max_msa_clusters=sample["sequences"],
            max_templates=sample["max_templates"],
            crop_size=sample["residues"],
        )
    return whole


def read_mmcif(path: Path) -> Any:
    return mmcif_parsing.parse(file_id=path.stem, mmcif_string=path.read_text()).mmcif_object


def template_of(mmcif: Any, chain: str, query: str, columns: dict[int, int]) -> Features:
    """`columns` maps residues of the query to those of the chain."""
    features: Features = templates._extract_template_features(
        mmcif, mmcif.file_id, columns, mmcif.chain_to_seqres[chain], query, chain, ""
    )[0]
    features["template_domain_names"] = b""
    return features | {"template_sum_probs": [0.0]}


def protein_of(whole: Any, msa: Any, hits: list[Features]) -> Features:
    """The features that no pass draws anew."""
    query = msa.sequences[0]
    raw = pipeline.make_sequence_features(query, "", len(query)) | pipeline.make_msa_features([msa])
    raw["deletion_matrix"] = raw["deletion_matrix_int"].astype(np.float32)
    for name, dtype in templates.TEMPLATE_FEATURES.items():
        raw[name] = np.stack([hit[name] for hit in hits]).astype(dtype)
    common = whole.data.common
    tensors = proteins_dataset.np_to_tensor_dict(
        raw, common.unsupervised_features + common.template_features
    )
    protein: Features = input_pipeline.compose(input_pipeline.nonensembled_map_fns(whole.data))(
        tensors
    )
    return protein


def pass_of(whole: Any, protein: Features) -> Features:
    steps = input_pipeline.ensembled_map_fns(whole.data)
    features: Features = input_pipeline.compose(steps)(dict(protein))
    # Files have three decimals, which float32 does not keep.
    name = "template_all_atom_positions"
    return features | {name: features[name].astype(np.float64).round(3)}


def targets_of(features: Features, mmcif: Any, chain: str) -> Features:
    """DeepMind published the losses, and the functions that make their targets, but not this."""
    residues, crop = features["aatype"], features["residue_index"]
    atoms, mask = (x[crop] for x in templates._get_atom_positions(mmcif, chain, 150.0))
    atoms, mask = atoms.round(3), mask.astype(np.float64)
    frames = all_atom.atom37_to_frames(residues, atoms, mask)
    backbone = frames["rigidgroups_gt_frames"][:, 0]
    quaternions = quat_affine.rot_to_quat(backbone[:, :9].reshape(-1, 3, 3), unstack_inputs=True)
    angles = all_atom.atom37_to_torsion_angles(residues[None], atoms[None], mask[None])
    chi = angles["torsion_angles_sin_cos"][0, :, 3:]
    atoms14, mask14 = (all_atom.atom37_to_atom14(x, features) for x in (atoms, mask))
    get_other = jax.vmap(all_atom.get_alt_atom14, in_axes=(None, 2, None), out_axes=(2, None))
    other, other_mask = get_other(residues, atoms14, mask14)
    betas, beta_mask = data_transforms.pseudo_beta_fn(residues, atoms, mask)
    targets: Features = frames | {
        "all_atom_positions": atoms,
        "all_atom_mask": mask,
        "backbone_affine_tensor": np.concatenate([quaternions, backbone[:, 9:]], -1),
        "backbone_affine_mask": frames["rigidgroups_gt_exists"][:, 0],
        "chi_angles": np.arctan2(chi[..., 0], chi[..., 1]),
        "chi_mask": angles["torsion_angles_mask"][0, :, 3:],
        "atom14_gt_positions": atoms14,
        "atom14_gt_exists": mask14,
        "atom14_alt_gt_positions": other,
        "atom14_alt_gt_exists": other_mask,
        "atom14_atom_is_ambiguous": 1 - all_atom.RENAMING_MATRICES.diagonal(0, 1, 2)[residues],
        "pseudo_beta": betas,
        "pseudo_beta_mask": beta_mask,
        "resolution": np.float64(mmcif.header["resolution"]),
    }
    return targets


def model_of(whole: Any, has_loss: bool = True) -> Any:
    """A Haiku transform of the passes' features. It gives the last pass's loss and outputs."""
    trunk = whole.model.embeddings_and_evoformer

    def run(passes: list[Features]) -> tuple[Any, Any]:
        with hk.name_scope("alphafold"):
            iteration = modules.AlphaFoldIteration(whole.model, whole.model.global_config)
        length = len(passes[0]["aatype"])
        recycled = {
            "prev_pos": jnp.zeros((length, residue_constants.atom_type_num, 3)),
            "prev_msa_first_row": jnp.zeros((length, trunk.msa_channel)),
            "prev_pair": jnp.zeros((length, length, trunk.pair_channel)),
        }
        *earlier, last = jax.tree.map(lambda x: x[None], passes)
        for features in earlier:
            out = jax.lax.stop_gradient(iteration(features, recycled, is_training=True))
            recycled = {
                "prev_pos": out["structure_module"]["final_atom_positions"],
                "prev_msa_first_row": out["representations"]["msa_first_row"],
                "prev_pair": out["representations"]["pair"],
            }
        if not has_loss:
            return 0, iteration(last, recycled, is_training=True)
        out, loss = iteration(last, recycled, is_training=True, compute_loss=True)
        return loss, out

    return hk.transform(run)


def terms_of(whole: Any, out: Any, features: Features) -> Features:
    """The loss's terms without their weights, under Tessera's names."""
    sizes, folded = whole.model.heads.structure_module, out["structure_module"]
    terms = {
        "side_chain_fape": folded["sidechain_fape"],
        "distogram": out["distogram"]["loss"],
        "masked_msa": out["masked_msa"]["loss"],
        "plddt": out["predicted_lddt"]["loss"],
        "resolved": out["experimentally_resolved"]["loss"],
        "aligned_error": out["predicted_aligned_error"]["loss"],
    }
    for name, add_loss, more in (
        ("backbone_fape", folding.backbone_loss, {}),
        ("unclamped", folding.backbone_loss, {"use_clamped_fape": 0}),
        ("torsion", folding.supervised_chi_loss, {}),
        ("violation", folding.structural_violation_loss, {}),
    ):
        total = {"loss": 0}
        add_loss(total, features | more, folded, sizes)
        terms[name] = total["loss"]
    return terms


def main() -> None:
    model, sample, alignment, structure, steps, recompute = sys.argv[1:]
    whole = config_of(json.loads(model), json.loads(sample))
    whole.model.global_config.use_remat = recompute == "1"
    msa, mmcif = parsers.parse_a3m(Path(alignment).read_text()), read_mmcif(Path(structure))
    query = msa.sequences[0]
    hits = [template_of(mmcif, chain, query, {i: i for i in range(len(query))}) for chain in "AB"]
    features = pass_of(whole, protein_of(whole, msa, hits))
    passes = jax.tree.map(jnp.asarray, [features | targets_of(features, mmcif, "A")])
    transform, key = model_of(whole), jax.random.key(0)
    weights = jax.jit(transform.init)(key, passes)

    def adam(state: Any, key: Any, passes: Any) -> Any:
        weights, first, second = state
        gradients = jax.grad(lambda w: transform.apply(w, key, passes)[0])(weights)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        change = jax.tree.map(lambda m, v: 1e-5 * m / (jnp.sqrt(v) + 1e-6), first, second)
        return jax.tree.map(jnp.subtract, weights, change), first, second

    step = jax.jit(adam, donate_argnums=0)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))
    seconds = []
    for number in range(int(steps)):
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, jax.random.fold_in(key, number), passes))
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()

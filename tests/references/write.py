"""Writes this folder's references with DeepMind's AlphaFold, in float64. Start it with write.sh."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import haiku as hk
import jax
import numpy as np
import peer_alphafold as peer
from alphafold.common import confidence
from alphafold.data import parsers
from alphafold.model import all_atom, common_modules, config, layer_stack, modules, utils
from alphafold.model.tf import data_transforms, np_backend
from deepmind_weights import to_openfold
from safetensors.numpy import save_file

# tests/references/alphafold_test.cc has these too.
MODEL = {
    "evoformer": {
        "blocks": 2,
        "msa_dim": 8,
        "pair_dim": 6,
        "single_dim": 10,
        "msa_heads": 2,
        "pair_heads": 2,
        "multiplication_dim": 4,
        "outer_product_dim": 3,
        "transition_factor": 2,
    },
    "extra_msa": {"blocks": 2, "dim": 4},
    "template_stack": {"blocks": 2, "dim": 4, "heads": 2, "transition_factor": 1},
    "structure": {
        "layers": 3,
        "heads": 2,
        "head_dim": 3,
        "query_points": 2,
        "value_points": 3,
        "angle_dim": 6,
    },
    "plddt_dim": 7,
    "violation_weight": 1,
}
SAMPLE = {"sequences": 5, "extra_sequences": 9, "max_templates": 3, "residues": 40}
CROP_START, PASSES = 18, 3
EVERY_RESIDUE = "ARNDCQEGHILKMFPSTWYV"

draw = np.random.default_rng(1)


def flat(weights):
    return {
        f"{scope}//{name}": np.asarray(array)
        for scope, arrays in weights.items()
        for name, array in arrays.items()
    }


def prefixed(prefix, arrays):
    return {prefix + name: np.array(array, order="C") for name, array in arrays.items()}


def random_weights(transform, *inputs):
    """No weight is 0 or 1, as those would hide mistakes. Each is a number that float32 has too."""

    def array(path, shape):
        values = 0.35 * draw.standard_normal(shape.shape) + (path[-1].key == "scale")
        return values.astype(np.float32).astype(np.float64)

    shapes = jax.eval_shape(transform.init, jax.random.key(0), *inputs)
    return jax.tree.map_with_path(array, shapes)


def stored_weights(weights):
    return {name: x.astype(np.float32) for name, x in to_openfold(flat(weights)).items()}


def pass_with(whole, protein, crop_start, deleted_blocks, order, masking, replacement):
    """Runs DeepMind's pipeline, whose generators give the numbers that Tessera will be given."""
    tagged = protein | {"msa_row_mask": np.arange(len(protein["msa"]))}
    blocks = SimpleNamespace(msa_fraction_per_block=0.3, randomize_num_blocks=False, num_blocks=2)
    with mock.patch.object(np_backend.random, "uniform", return_value=deleted_blocks):
        kept = data_transforms.block_delete_msa(blocks)(tagged)
    rows = list(kept["msa_row_mask"])
    shuffled = np.array([rows.index(row) for row in order if row in rows], dtype=np.int32)
    centres = min(len(rows), len(masking))

    def categorical(shares):
        return (replacement[:centres, :, None] >= shares.cumsum(-1)[..., :-1]).sum(-1)

    with (
        mock.patch.object(
            np_backend,
            "random_shuffle",
            side_effect=[shuffled, np.arange(len(rows) - centres)],
        ),
        mock.patch.object(np_backend.random, "uniform", return_value=masking[:centres]),
        mock.patch.object(np_backend.random, "stateless_uniform", side_effect=[crop_start, [0]]),
        mock.patch.object(data_transforms, "shaped_categorical", categorical),
    ):
        return peer.pass_of(whole, kept)


def in_tesseras_form(features):
    def counts(squashed):
        return 3 * np.tan(squashed.astype(np.float64) * np.pi / 2)

    msa = features["msa_feat"]
    return {
        "msa": msa[..., :23].argmax(-1).astype(np.int32),
        "deletions": counts(msa[..., 24]).astype(np.float32),
        "msa_mask": features["msa_mask"],
        "msa_targets": np.where(features["bert_mask"], features["true_msa"], -100),
        "cluster_profile": msa[..., 25:48],
        "cluster_deletions": counts(msa[..., 48]).astype(np.float32),
        "extra_msa": features["extra_msa"],
        "extra_deletions": counts(features["extra_deletion_value"]).astype(np.float32),
        "extra_mask": features["extra_msa_mask"],
    }


def stacked(dictionaries):
    return {name: np.stack([each[name] for each in dictionaries]) for name in dictionaries[0]}


def prediction(whole, weights, hit):
    """Of one sequence that has every amino acid, with nothing masked and no template."""
    length = len(EVERY_RESIDUE)
    whole.data.eval.update(crop_size=length, masked_msa_replace_fraction=0.0)
    hit = {name: x[:length] if np.ndim(x) > 1 else x for name, x in hit.items()}
    protein = peer.protein_of(whole, parsers.parse_a3m(f">\n{EVERY_RESIDUE}"), [hit])
    features = peer.pass_of(whole, protein)
    for name in ("template_mask", "template_all_atom_masks", "template_pseudo_beta_mask"):
        features[name] = 0 * features[name]
    apply = jax.jit(peer.model_of(whole, has_loss=False).apply)
    out = jax.tree.map(np.asarray, apply(weights, jax.random.key(0), [features] * 2)[1])
    error = out["predicted_aligned_error"]
    atoms = out["structure_module"]["final_atom_positions"]
    return {
        "atoms": all_atom.atom37_to_atom14(atoms, features),
        "plddt": confidence.compute_plddt(out["predicted_lddt"]["logits"]),
        "aligned_error": confidence.compute_predicted_aligned_error(
            error["logits"], error["breaks"]
        )["predicted_aligned_error"],
        "tm_score": confidence.predicted_tm_score(error["logits"], error["breaks"]),
    }


def mutants_of(alignment):
    """2Q2K has only three relatives, so its alignment gets mutants, with gaps and insertions."""
    rows = parsers.parse_a3m(alignment).sequences
    changes = [*EVERY_RESIDUE, "X", "-", "-", "-", "kA", "pgsL"]
    mutants = [
        "".join(draw.choice(changes) if draw.random() < 0.2 else x for x in rows[i % len(rows)])
        for i in range(20)
    ]
    return "".join(f">{i}\n{row}\n" for i, row in enumerate(mutants))


def whole_model(data, alignment):
    whole = peer.config_of(MODEL, SAMPLE)
    whole.model.global_config.deterministic = True
    whole.model.heads.structure_module.dropout = 0.0
    msa = parsers.parse_a3m(alignment)
    query, mmcif = msa.sequences[0], peer.read_mmcif(data / "2q2k.cif")
    # The second template is out of register, and has a gap.
    columns = [{i: i for i in range(70)}, {i: i + 3 for i in range(67) if i not in (40, 41)}]
    hits = [peer.template_of(mmcif, *pair) for pair in zip("BA", [query] * 2, columns, strict=True)]
    protein = peer.protein_of(whole, msa, hits)
    draws = [
        {
            "deleted_blocks": draw.integers(len(msa), size=2),
            "order": draw.permutation(np.arange(1, len(msa))),
            "masking": draw.random((SAMPLE["sequences"], 70), np.float32),
            "replacement": draw.random((SAMPLE["sequences"], 70), np.float32),
        }
        for _ in range(PASSES)
    ]
    passes = [pass_with(whole, protein, CROP_START, **each) for each in draws]
    passes[-1] |= peer.targets_of(passes[-1], mmcif, "A")
    transform = peer.model_of(whole)
    weights = random_weights(transform, passes)
    differentiate = jax.jit(jax.value_and_grad(transform.apply, has_aux=True))
    (loss, out), gradients = differentiate(weights, jax.random.key(0), passes)
    return (
        prefixed("weight.", stored_weights(weights))
        | prefixed("gradient.", to_openfold(flat(gradients)))
        | prefixed("draws.", stacked(draws))
        | prefixed("feature.", stacked([in_tesseras_form(each) for each in passes]))
        | prefixed("loss.", peer.terms_of(whole, out, passes[-1]) | {"total": loss})
        | prefixed("", {"atoms": out["structure_module"]["final_atom14_positions"]})
        | prefixed("prediction.", prediction(whole, weights, hits[0]))
    )


def trunk():
    """Two blocks, with masks. Outputs at masked positions mean nothing, and are stored as 0."""
    model = peer.config_of(MODEL, SAMPLE).model
    model.global_config.deterministic = True
    block = model.embeddings_and_evoformer.evoformer
    with block.unlocked():
        for part in (block.msa_row_attention_with_pair_bias, block.msa_column_attention):
            part.update(num_head=4, key_dim=12, value_dim=12)
        for part in (block.triangle_attention_starting_node, block.triangle_attention_ending_node):
            part.update(key_dim=10, value_dim=10)
    present = np.ones((2, 7))
    present[1, 5:] = 0
    masks = {
        "msa": present[:, None] * (draw.random((2, 5, 7)) < [[1], [0.8], [0.8], [0.8], [0.8]]),
        "pair": present[:, None] * present[:, :, None],
    }
    shapes = {"msa": (2, 5, 7, 8), "pair": (2, 7, 7, 6), "single": (2, 7, 10)}
    inputs = {name: draw.standard_normal(shapes[name]) for name in masks}
    cotangents = {name: draw.standard_normal(shape) for name, shape in shapes.items()}

    @hk.transform
    def stack(x, mask):
        with hk.name_scope("evoformer"):
            iteration = modules.EvoformerIteration(block, model.global_config, is_extra_msa=False)
            x = layer_stack.layer_stack(2)(lambda x: iteration(x, mask))(x)
            single = common_modules.Linear(10, name="single_activations")(x["msa"][0])
        masked = {name: x[name] * mask[name][..., None] for name in mask}
        return masked | {"single": single * mask["msa"][0, :, None]}

    def loss(weights, inputs):
        outputs = jax.vmap(lambda *x: stack.apply(weights, jax.random.key(0), *x))(inputs, masks)
        return sum((outputs[name] * cotangents[name]).sum() for name in outputs), outputs

    weights = random_weights(stack, *jax.tree.map(lambda x: x[0], (inputs, masks)))
    (of_weights, of_inputs), outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
        weights, inputs
    )
    arrays = (
        prefixed("weight.", to_openfold(flat(weights)))
        | prefixed("grad.weight.", to_openfold(flat(of_weights)))
        | prefixed("input.", inputs | {f"{name}_mask": mask for name, mask in masks.items()})
        | prefixed("grad.input.", of_inputs)
        | prefixed("output.", outputs)
        | prefixed("cotangent.", cotangents)
    )
    return {name.replace("evoformer.", ""): array for name, array in arrays.items()}


def full_size_shapes(data):
    """One line for each array of params_model_1_ptm.npz: its key and its shape."""
    whole = config.model_config("model_1_ptm")
    whole.model.global_config.bfloat16 = False
    trunk = whole.model.embeddings_and_evoformer
    for block in (trunk.evoformer, trunk.template.template_pair_stack):
        block.triangle_multiplication_outgoing.fuse_projection_weights = False
        block.triangle_multiplication_incoming.fuse_projection_weights = False
    with whole.data.unlocked():
        whole.data.eval.crop_size = 70
    msa = parsers.parse_a3m((data / "2q2k_A_bfd_uniclust_hits.a3m").read_text())
    mmcif = peer.read_mmcif(data / "2q2k.cif")
    hit = peer.template_of(mmcif, "B", msa.sequences[0], {i: i for i in range(70)})
    passes = [peer.pass_of(whole, peer.protein_of(whole, msa, [hit]))]
    shapes = jax.eval_shape(peer.model_of(whole, has_loss=False).init, jax.random.key(0), passes)
    return "".join(
        " ".join([f"{scope}//{name}", *map(str, array.shape)]) + "\n"
        for scope, arrays in sorted(shapes.items())
        for name, array in sorted(arrays.items())
    )


def main():
    folder, data = Path(sys.argv[1]), Path(os.environ["TESSERA_TEST_DATA"], "protein")
    torsion_angles = all_atom.atom37_to_torsion_angles
    aligned_error_loss = modules.PredictedAlignedErrorHead.loss

    def with_zeros_for_undefined_angles(*arguments, **options):
        """DeepMind's values there are made of rounding errors, or depend on the file's origin."""
        angles = torsion_angles(*arguments, **options | {"placeholder_for_undefined": False})
        mask = angles.pop("torsion_angles_mask")
        return {"torsion_angles_mask": mask} | {k: v * mask[..., None] for k, v in angles.items()}

    def with_a_first_bin_for_rounding(head, out, features):
        """A residue's error in its own frame is 0, which XLA's fused multiply-add just exceeds."""
        error = out["predicted_aligned_error"]
        error = error | {"breaks": error["breaks"].at[0].set(1e-9)}
        return aligned_error_loss(head, out | {"predicted_aligned_error": error}, features)

    jax.config.update("jax_enable_x64", True)
    modules.PredictedAlignedErrorHead.loss = with_a_first_bin_for_rounding
    utils.half_dtype = lambda _: np.float64
    all_atom.atom37_to_torsion_angles = with_zeros_for_undefined_angles
    (folder / "model_1_ptm_shapes.txt").write_text(full_size_shapes(data))
    save_file(trunk(), folder / "evoformer.safetensors")
    alignment = (data / "2q2k_A_bfd_uniclust_hits.a3m").read_text()
    mutants = mutants_of(alignment)
    (folder / "mutants.a3m").write_text(mutants)
    save_file(whole_model(data, alignment + mutants), folder / "alphafold.safetensors")


if __name__ == "__main__":
    main()

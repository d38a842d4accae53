"""The trunk of AlphaFold2 in plain PyTorch, with OpenFold's names. tests/interop checks it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from workloads import Trunk


def holder(**children: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(children)


class Attention(nn.Module):
    """Within each row of [batch, rows, columns, channels]."""

    def __init__(self, dim: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.linear_q = nn.Linear(dim, heads * width, bias=False)
        self.linear_k = nn.Linear(dim, heads * width, bias=False)
        self.linear_v = nn.Linear(dim, heads * width, bias=False)
        self.linear_g = nn.Linear(dim, heads * width)
        self.linear_o = nn.Linear(heads * width, dim)

    def forward(self, x: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        q, k, v = (
            linear(x).flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for linear in (self.linear_q, self.linear_k, self.linear_v)
        )
        added = (1e9 * (mask - 1))[:, :, None, None, :]
        if bias is not None:
            added = added + bias.permute(0, 3, 1, 2).contiguous()[:, None]
        mixed = F.scaled_dot_product_attention(q, k, v, added.flatten(0, 1).to(q.dtype))
        gate = self.linear_g(x).sigmoid()
        output: Tensor = self.linear_o(gate * mixed.transpose(1, 2).reshape(gate.shape))
        return output


class Transition(nn.Module):
    def __init__(self, dim: int, factor: int) -> None:
        super().__init__()
        self.layer_norm = nn.LayerNorm(dim)
        self.linear_1 = nn.Linear(dim, factor * dim)
        self.linear_2 = nn.Linear(factor * dim, dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        update: Tensor = self.linear_2(self.linear_1(self.layer_norm(x)).relu_())
        return update * mask[..., None]


class OuterProductMean(nn.Module):
    def __init__(self, sizes: Trunk) -> None:
        super().__init__()
        self.layer_norm = nn.LayerNorm(sizes.msa_dim)
        self.linear_1 = nn.Linear(sizes.msa_dim, sizes.outer_product_dim)
        self.linear_2 = nn.Linear(sizes.msa_dim, sizes.outer_product_dim)
        self.linear_out = nn.Linear(sizes.outer_product_dim**2, sizes.pair_dim)

    def forward(self, msa: Tensor, mask: Tensor) -> Tensor:
        x = self.layer_norm(msa)
        a, b = (linear(x) * mask[..., None] for linear in (self.linear_1, self.linear_2))
        sums: Tensor = self.linear_out(torch.einsum("bsic,bsje->bijce", a, b).flatten(3))
        return sums / (1e-3 + mask.mT @ mask)[..., None]


class TriangleMultiplication(nn.Module):
    def __init__(self, dim: int, hidden: int, outgoing: bool) -> None:
        super().__init__()
        self.outgoing = outgoing
        self.layer_norm_in = nn.LayerNorm(dim)
        self.layer_norm_out = nn.LayerNorm(hidden)
        self.linear_a_p = nn.Linear(dim, hidden)
        self.linear_a_g = nn.Linear(dim, hidden)
        self.linear_b_p = nn.Linear(dim, hidden)
        self.linear_b_g = nn.Linear(dim, hidden)
        self.linear_g = nn.Linear(dim, dim)
        self.linear_z = nn.Linear(hidden, dim)

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        x = self.layer_norm_in(pair)
        a, b = (
            (gate(x).sigmoid() * value(x) * mask[..., None]).permute(0, 3, 1, 2).contiguous()
            for gate, value in (
                (self.linear_a_g, self.linear_a_p),
                (self.linear_b_g, self.linear_b_p),
            )
        )
        product = (a @ b.mT if self.outgoing else a.mT @ b).permute(0, 2, 3, 1).contiguous()
        update: Tensor = self.linear_z(self.layer_norm_out(product)) * self.linear_g(x).sigmoid()
        return update


class TriangleAttention(nn.Module):
    """Around the starting node."""

    def __init__(self, sizes: Trunk) -> None:
        super().__init__()
        self.layer_norm = nn.LayerNorm(sizes.pair_dim)
        self.linear = nn.Linear(sizes.pair_dim, sizes.pair_heads, bias=False)
        self.mha = Attention(sizes.pair_dim, sizes.pair_heads, sizes.pair_head_dim)

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        x = self.layer_norm(pair)
        update: Tensor = self.mha(x, mask, self.linear(x))
        return update


class Block(nn.Module):
    def __init__(self, sizes: Trunk) -> None:
        super().__init__()
        msa, pair, hidden = sizes.msa_dim, sizes.pair_dim, sizes.multiplication_dim
        self.msa_att_row = holder(
            layer_norm_m=nn.LayerNorm(msa),
            layer_norm_z=nn.LayerNorm(pair),
            linear_z=nn.Linear(pair, sizes.msa_heads, bias=False),
            mha=Attention(msa, sizes.msa_heads, sizes.msa_head_dim),
        )
        self.msa_att_col = holder(
            _msa_att=holder(
                layer_norm_m=nn.LayerNorm(msa),
                mha=Attention(msa, sizes.msa_heads, sizes.msa_head_dim),
            )
        )
        self.msa_transition = Transition(msa, sizes.transition_factor)
        self.outer_product_mean = OuterProductMean(sizes)
        self.pair_stack = holder(
            tri_mul_out=TriangleMultiplication(pair, hidden, outgoing=True),
            tri_mul_in=TriangleMultiplication(pair, hidden, outgoing=False),
            tri_att_start=TriangleAttention(sizes),
            tri_att_end=TriangleAttention(sizes),
            pair_transition=Transition(pair, sizes.transition_factor),
        )

    def drop(self, update: Tensor, probability: float) -> Tensor:
        return update * F.dropout(torch.ones_like(update[:, :1]), probability, self.training)

    def forward(
        self, m: Tensor, z: Tensor, m_mask: Tensor, z_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        row, stack = self.msa_att_row, self.pair_stack
        bias = row["linear_z"](row["layer_norm_z"](z))
        m = m + self.drop(row["mha"](row["layer_norm_m"](m), m_mask, bias), 0.15)
        norm, attention = self.msa_att_col["_msa_att"].children()
        m = m + attention(norm(m).transpose(1, 2), m_mask.mT).transpose(1, 2)
        m = m + self.msa_transition(m, m_mask)
        z = z + self.outer_product_mean(m, m_mask)
        for name in ("tri_mul_out", "tri_mul_in", "tri_att_start"):
            z = z + self.drop(stack[name](z, z_mask), 0.25)
        z = z + self.drop(stack["tri_att_end"](z.transpose(1, 2), z_mask.mT), 0.25).transpose(1, 2)
        return m, z + stack["pair_transition"](z, z_mask)


class Stack(nn.Module):
    def __init__(self, sizes: Trunk, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.blocks))
        self.linear = nn.Linear(sizes.msa_dim, sizes.single_dim)

    def forward(self, m: Tensor, z: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor]:
        for block in self.blocks:
            if self.recompute:
                m, z = checkpoint(block, m, z, *masks, use_reentrant=False)
            else:
                m, z = block(m, z, *masks)
        return m, z


class Evoformer(nn.Module):
    """It takes a batch as models/evoformer/features.h describes it, and gives the loss."""

    def __init__(self, sizes: Trunk, recompute: bool = False) -> None:
        super().__init__()
        self.input_embedder = holder(
            linear_tf_z_i=nn.Linear(22, sizes.pair_dim),
            linear_tf_z_j=nn.Linear(22, sizes.pair_dim),
            linear_tf_m=nn.Linear(22, sizes.msa_dim),
            linear_msa_m=nn.Linear(49, sizes.msa_dim),
            linear_relpos=nn.Linear(65, sizes.pair_dim),
        )
        self.evoformer = Stack(sizes, recompute)
        self.evoformer.linear.requires_grad_(False)
        self.aux_heads = holder(
            masked_msa=holder(linear=nn.Linear(sizes.msa_dim, 23)),
            distogram=holder(linear=nn.Linear(sizes.pair_dim, 64)),
        )

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        embed, dtype = self.input_embedder, self.evoformer.linear.weight.dtype
        residues = F.one_hot(batch["msa"], 23).to(dtype)
        deleted = batch["deletions"][..., None].to(dtype)
        squashed = (deleted / 3).atan() * (2 / math.pi)
        query = F.one_hot(batch["msa"][:, 0].clamp_max(20) + 1, 22).to(dtype)
        features = torch.cat([residues, deleted.clamp_max(1), squashed, residues, squashed], -1)
        m = embed["linear_msa_m"](features) + embed["linear_tf_m"](query)[:, None]
        index = torch.arange(query.shape[1], device=query.device)
        offsets = F.one_hot((index[:, None] - index).clamp(-32, 32) + 32, 65).to(dtype)
        z = embed["linear_relpos"](offsets) + embed["linear_tf_z_i"](query)[:, :, None]
        z = z + embed["linear_tf_z_j"](query)[:, None]

        mask = batch["msa_mask"].to(dtype)
        m, z = self.evoformer(m, z, mask, mask[:, 0, :, None] * mask[:, 0, None, :])
        half = self.aux_heads.get_submodule("distogram.linear")(z)
        return mean_loss(
            self.aux_heads.get_submodule("masked_msa.linear")(m), batch["msa_targets"]
        ) + mean_loss(half + half.transpose(1, 2), batch["distance_bins"])


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.flatten(0, 2).to(torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(wide, targets.flatten(), reduction="sum")
    return total / (targets >= 0).sum().clamp_min(1)

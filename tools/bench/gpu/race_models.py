"""The race's models in PyTorch, on the default device: no wrapper, fused projections, and the loss
compiled with the head."""

import copy
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from cells import LORA_RANK, RESIDUES, SEQUENCES, Cell
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)


class Projections(nn.Linear):
    """Layers that share their input, as one matmul. With LoRA, each has an adapter."""

    def __init__(self, c: Cell, inputs: int, *widths: int) -> None:
        super().__init__(inputs, sum(widths), bias=False)
        self.widths = widths
        self.lora_a = nn.Parameter(torch.empty(LORA_RANK * len(widths), inputs)) if c.lora else None
        self.lora_b = nn.ParameterList(torch.empty(width, LORA_RANK) for width in widths if c.lora)

    def forward(self, x: Tensor) -> Tensor:
        if self.lora_a is None:
            return super().forward(x)
        rows = x.flatten(0, -2)
        y = torch.addmm(
            rows @ self.weight.T, rows @ self.lora_a.T, torch.block_diag(*self.lora_b).T, alpha=2
        )
        return y.unflatten(0, x.shape[:-1])


def projections(c: Cell, inputs: int, *widths: int) -> nn.Linear:
    """torchao converts only plain linear layers."""
    return nn.Linear(inputs, sum(widths), bias=False) if c.fp8 else Projections(c, inputs, *widths)


class Experts(nn.Module):
    def __init__(self, c: Cell) -> None:
        super().__init__()
        self.top_k = c.top_k
        self.router = nn.Linear(c.dim, c.experts, bias=False)
        self.up = nn.Parameter(torch.empty(c.experts, 2 * c.ffn, c.dim))
        self.down = nn.Parameter(torch.empty(c.experts, c.dim, c.ffn))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).float().softmax(-1).topk(self.top_k)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True)
        gate, up = torch._grouped_mm(rows[order // self.top_k], self.up.mT, ends.int()).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * up, self.down.mT, ends.int())
        return (
            (y[order.argsort()].unflatten(0, weights.shape) * weights[..., None]).sum(1).view_as(x)
        )


class SwiGlu(nn.Module):
    def __init__(self, c: Cell) -> None:
        super().__init__()
        self.up = projections(c, c.dim, c.ffn, c.ffn)
        self.down = projections(c, c.ffn, c.dim)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Attention(nn.Module):
    def __init__(self, c: Cell) -> None:
        super().__init__()
        self.heads = (c.heads, c.kv_heads, c.kv_heads)
        self.qkv = projections(c, c.dim, *(heads * c.width for heads in self.heads))
        self.out = projections(c, c.heads * c.width, c.dim)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(c.width, 1e-5) if c.qk_norm else nn.Identity() for _ in "qk"
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: BlockMask | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if mask is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            y = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class GatedDeltaNet(nn.Module):
    """On the Triton kernels of flash-linear-attention."""

    def __init__(self, c: Cell) -> None:
        super().__init__()
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        self.rule = chunk_gated_delta_rule
        self.heads, inner = c.heads, c.heads * c.width
        self.widths = (3 * inner, inner, c.heads, c.heads)
        self.inputs = nn.Linear(c.dim, sum(self.widths), bias=False)
        self.taps = nn.Parameter(torch.empty(4, 3 * inner))
        self.log_rates, self.shifts = (nn.Parameter(torch.zeros(c.heads)) for _ in range(2))
        self.norm = nn.RMSNorm(c.width, 1e-5)
        self.out = nn.Linear(inner, c.dim, bias=False)

    def forward(self, x: Tensor, *_: Tensor | BlockMask | None) -> Tensor:
        qkv, gate, beta, decay = self.inputs(x).split(self.widths, -1)
        # The compiler makes one kernel of this convolution.
        padded = F.pad(qkv, (0, 0, len(self.taps) - 1, 0))
        mixed = sum(padded[:, i : i + x.size(1)] * tap for i, tap in enumerate(self.taps.unbind()))
        q, k, v = F.silu(mixed).unflatten(-1, (3, self.heads, -1)).unbind(2)
        g = -self.log_rates.float().exp() * F.softplus(decay.float() + self.shifts)
        y = self.rule(q, k, v, g=g, beta=beta.sigmoid(), use_qk_l2norm_in_kernel=True)[0]
        return self.out(self.norm(y).flatten(2) * F.silu(gate))


class Block(nn.Module):
    def __init__(self, c: Cell, index: int) -> None:
        super().__init__()
        self.norm_1, self.norm_2 = nn.RMSNorm(c.dim, 1e-5), nn.RMSNorm(c.dim, 1e-5)
        self.mixer = GatedDeltaNet(c) if (index + 1) % c.attention_every else Attention(c)
        self.mlp = Experts(c) if c.experts else SwiGlu(c)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: BlockMask | None) -> Tensor:
        x = x + self.mixer(self.norm_1(x), cos, sin, mask)
        return x + self.mlp(self.norm_2(x))


class Llama(nn.Module):
    def __init__(self, c: Cell) -> None:
        super().__init__()
        self.embed = nn.Embedding(c.vocab, c.dim)
        self.blocks = nn.ModuleList(Block(c, index) for index in range(c.layers))
        self.norm = nn.RMSNorm(c.dim, 1e-5)
        self.head = nn.Linear(c.dim, c.vocab, bias=False)
        if c.tied:
            self.head.weight = self.embed.weight
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
            if c.lora and ".lora_" not in name:
                weight.requires_grad_(False)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())


def llama(c: Cell, compiled: bool) -> tuple[nn.Module, nn.Module, Callable[[], Tensor]]:
    master = Llama(c)
    model = copy.deepcopy(master).bfloat16()
    for weight in master.parameters():
        if not weight.requires_grad:
            weight.data = weight.new_empty(0)  # A frozen weight needs no master.
    if c.fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.blocks)
    loss = torch.compile(model.loss) if compiled else model.loss
    for block in model.blocks if compiled else []:
        block.compile(fullgraph=isinstance(block.mixer, Attention))
    angles = torch.outer(torch.arange(c.sequence), 1e4 ** (-torch.arange(0, c.width, 2) / c.width))
    cos, sin = (
        t[:, None] if compiled else t[:, None].bfloat16() for t in (angles.cos(), angles.sin())
    )
    tokens = torch.tensor(c.tokens().astype(np.int64)).unfold(0, c.sequence + 1, c.sequence)
    batches = iter(tokens.split(c.batch // c.micro_batches))
    mask = None
    if c.packed:
        lengths = torch.tensor(c.document_lengths())
        ids = torch.repeat_interleave(lengths)[: c.batch * c.sequence].view(c.batch, -1)
        same = lambda b, _, q, k: (q >= k) & (ids[b, q] == ids[b, k])  # noqa: E731
        mask = create_block_mask(same, c.batch, None, c.sequence, c.sequence)

    def forward() -> Tensor:
        batch = next(batches)
        x = model.embed(batch[:, :-1])
        for block in model.blocks:
            x = block(x, cos, sin, mask)
        return loss(x, batch[:, 1:].contiguous())

    return master, model, forward


def evoformer(blocks: int, compiled: bool) -> tuple[nn.Module, nn.Module, Callable[[], Tensor]]:
    """The project's own PyTorch trunk, from tools/bench."""
    from peer_evoformer import Evoformer
    from workloads import Trunk

    master = Evoformer(Trunk(blocks=blocks), recompute=True)
    model = copy.deepcopy(master).bfloat16()
    for block in model.evoformer.blocks if compiled else []:
        block.compile(fullgraph=True)
    shape = (1, SEQUENCES, RESIDUES)
    residues, hidden = torch.randint(20, shape), torch.rand(shape) < 0.15
    batch = {
        "msa": residues.masked_fill(hidden, 22),
        "deletions": torch.zeros_like(residues),
        "msa_mask": torch.ones_like(hidden),
        "msa_targets": residues.masked_fill(~hidden, -100),
        "distance_bins": torch.full((1, RESIDUES, RESIDUES), -100),
    }
    return master, model, lambda: model(batch)


class Muon:
    """Orthogonalizes all matrices of one shape as a batch, each projection by itself."""

    def __init__(self, model: Llama, rate: float, weight_decay: float, compiled: bool) -> None:
        self.rate, self.weight_decay = rate, weight_decay
        self.direction = (
            torch.compile(muon_direction, dynamic=False) if compiled else muon_direction
        )
        self.layers = [layer for layer in model.blocks.modules() if isinstance(layer, Projections)]
        self.groups: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for layer in self.layers:
            parts = (x.detach().split(layer.widths) for x in (layer.weight, layer.weight.grad))
            for weight, gradient in zip(*parts, strict=True):
                self.groups[weight.shape].append((weight, gradient))
        self.momenta = {
            shape: pairs[0][0].new_zeros(len(pairs), *shape) for shape, pairs in self.groups.items()
        }

    def step(self, gradient_divisor: Tensor) -> None:
        for shape, pairs in self.groups.items():
            weights, gradients = map(list, zip(*pairs, strict=True))
            directions = self.direction(gradients, gradient_divisor, self.momenta[shape]).unbind()
            torch._foreach_mul_(weights, 1 - self.rate * self.weight_decay)
            torch._foreach_add_(weights, directions, alpha=-0.2 * self.rate * max(shape) ** 0.5)


def muon_direction(gradients: list[Tensor], divisor: Tensor, momentum: Tensor) -> Tensor:
    gradient = torch.stack(gradients) / divisor
    x = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95).bfloat16()
    is_tall = x.size(1) > x.size(2)
    x = (x.mT if is_tall else x) / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return (x.mT if is_tall else x).float().contiguous()


def step_of(
    master: nn.Module,
    model: nn.Module,
    forward: Callable[[], Tensor],
    cell: Cell | None,
    compiled: bool,
    graphed: bool,
) -> tuple[Callable[[], None], Tensor]:
    """Returns a training step, and the tensor in which it leaves its loss."""
    rounds = cell.micro_batches if cell else 1
    masters = [weight for weight in master.parameters() if weight.requires_grad]
    working = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in masters:
        weight.grad = torch.zeros_like(weight)
    sums = [weight.grad for weight in masters]
    muon = Muon(master, 3e-4, 0.1, compiled) if cell and cell.muon else None
    taken = {layer.weight for layer in muon.layers} if muon else set()
    optimizer = torch.optim.AdamW(
        [weight for weight in masters if weight not in taken],
        3e-4,
        (0.9, 0.95),
        weight_decay=0.1,
        fused=True,
        capturable=graphed,
    )
    last_loss = torch.zeros((), device=masters[0].device)

    def step() -> None:
        for index in range(rounds):
            loss = forward()
            (loss / rounds).backward()
            gradients = [weight.grad for weight in working]
            (torch._foreach_add_ if index else torch._foreach_copy_)(sums, gradients)
            model.zero_grad()
            del gradients
        # The fused optimizer divides by this, which clips without another pass.
        optimizer.grad_scale = nn.utils.get_total_norm(sums, foreach=True).clamp_min(1)
        if muon:
            muon.step(optimizer.grad_scale)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(working, masters)
            last_loss.copy_(loss)

    return step, last_loss

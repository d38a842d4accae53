"""Muon, the z-losses, averaging and evaluation, against PyTorch and transformers."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from families import exact_model
from models import (
    BETAS,
    EPSILON,
    ONE_STEP,
    WEIGHT_DECAY,
    batches_of,
    gradients_of,
    largest_error,
    load_model,
    loss_of,
    save_model,
)
from programs import column, train, trainer
from safetensors.torch import load_file
from samples import BATCH, FLOAT64, LENGTH, PRETRAINED, UNCHANGED, save_tokens
from test_fine_tuning import TINY, save_tiny_model, write_lines

RATE = 0.01
WHOLE_STATE = "parallelism { fsdp { state_dict_type: 'full' } }"
EXPERTS = {"family": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.0}


class ExactMuon(torch.optim.Optimizer):
    """The iteration is applied to the singular values, so it shares no arithmetic with ours."""

    def __init__(self, matrices, parts_of):
        super().__init__(matrices, {})
        self.parts_of = parts_of

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            total = self.state[weight].setdefault("sum", torch.zeros_like(weight))
            total.mul_(0.95).add_(weight.grad)
            directions = self.parts_of(weight.grad + 0.95 * total)
            for part, direction in zip(self.parts_of(weight), directions, strict=True):
                u, s, vh = torch.linalg.svd(direction, full_matrices=False)
                s = s / s.norm()
                for _ in range(5):
                    s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
                part *= 1 - RATE * WEIGHT_DECAY
                part -= RATE * 0.2 * math.sqrt(max(part.shape)) * (u * s) @ vh


def separate_matrices(tensor):
    """transformers stacks the experts, and fuses each one's gate and up projections."""
    if tensor.dim() == 2:
        return [tensor]
    return [part for expert in tensor for part in (expert.split(37))]


def in_our_names(tensors):
    ours = {}
    for name, tensor in tensors:
        block, _, rest = name.partition(".mlp.")
        if not rest.startswith(("experts.", "gate.")):
            ours[name] = tensor
        elif rest == "gate.weight":
            ours[f"{block}.block_sparse_moe.gate.weight"] = tensor
        else:
            kinds = ["w2"] if rest.endswith("down_proj") else ["w1", "w3"]
            for i, part in enumerate(separate_matrices(tensor)):
                expert, kind = divmod(i, len(kinds))
                ours[f"{block}.block_sparse_moe.experts.{expert}.{kinds[kind]}.weight"] = part
    return ours


def updates_of(model, make_muon, batches):
    """Trains `model`, and returns how far each weight has moved."""
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    in_blocks = [weight for weight in model.model.layers.parameters() if weight.dim() > 1]
    groups = [
        {"params": [model.lm_head.weight, model.model.embed_tokens.weight]},
        {"params": [w for w in model.parameters() if w.dim() == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, RATE, BETAS, EPSILON, WEIGHT_DECAY)
    muon = make_muon(in_blocks)
    for batch in batches:
        model.zero_grad()
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adamw.step()
        muon.step()
    moved = in_our_names((name, w.detach() - before[name]) for name, w in model.named_parameters())
    return in_our_names(before.items()), moved


def error_of_updates(out, before, wanted):
    [path] = Path(out).glob("checkpoints/*/state.safetensors")
    after = load_file(path)
    return largest_error({name: after[name] - before[name] for name in wanted}, wanted)


@pytest.mark.parametrize(
    ("model_fields", "mesh", "ranks"),
    [({}, "", 1), (EXPERTS, "parallelism { tensor { degree: 2 } expert { degree: 2 } }", 4)],
)
def test_muon_in_float64_equals_an_outside_form(model_fields, mesh, ranks):
    save_model("model", **model_fields)
    batches = batches_of(save_tokens(), LENGTH, BATCH)
    with exact_model("model") as model:
        before, wanted = updates_of(model, lambda w: ExactMuon(w, separate_matrices), batches)
    muon = f"steps: 3 optimizer {{ learning_rate: {RATE} muon {{}} }}"
    train("out", PRETRAINED, FLOAT64, WHOLE_STATE, muon, mesh, ranks=ranks)
    error = error_of_updates("out", before, wanted)
    print(f"Largest error of a weight's change: {error:.1e}")
    assert error < 1e-9


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("", {"adjust_lr_fn": "match_rms_adamw"}),
        ("scale: ORIGINAL nesterov: false momentum: 0.8", {"nesterov": False, "momentum": 0.8}),
    ],
)
def test_muon_is_as_near_to_pytorchs_as_its_bfloat16_allows(ours, theirs):
    """The yardstick is how far PyTorch's own result moves when its gradients are rounded anew."""
    save_model("model")
    batches = batches_of(save_tokens(), LENGTH, BATCH)

    def pytorch(scale):
        def make(matrices):
            muon = torch.optim.Muon(matrices, RATE, WEIGHT_DECAY, **theirs)
            # Muon's step does not depend on the gradient's scale, but for rounding.
            muon.register_step_pre_hook(lambda *_: [w.grad.mul_(scale) for w in matrices] and None)
            return muon

        return updates_of(load_model("model"), make, batches)

    before, wanted = pytorch(1)
    rounding = largest_error(pytorch(1.3)[1], wanted)
    muon = f"steps: 3 optimizer {{ learning_rate: {RATE} muon {{ {ours} }} }}"
    train("out", PRETRAINED, WHOLE_STATE, muon)
    error = error_of_updates("out", before, wanted)
    print(f"Off by {error:.1e}, and PyTorch from itself by {rounding:.1e}")
    assert error < rounding * 1.5 < 0.2


def test_the_z_losses_and_their_gradients():
    save_model("model", **EXPERTS)
    batch = batches_of(save_tokens(), LENGTH, BATCH)[0]
    with exact_model("model") as model:
        routers = []
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(
                lambda gate, inputs, _: routers.append(inputs[0].view(-1, 24) @ gate.weight.T)
            )
        logits = model(batch[:, :-1]).logits
        head, router = (x.logsumexp(-1).square().mean() for x in (logits, torch.cat(routers)))
        loss = loss_of(model, batch) + 0.02 * head + 0.3 * router
        loss.backward()
    weights = "loss { z_loss_weight: 0.02 router_z_loss_weight: 0.3 }"
    mesh = "parallelism { tensor { degree: 2 } }"
    train("out", PRETRAINED, ONE_STEP, FLOAT64, weights, mesh, ranks=2)
    assert column("out", "z_loss") == pytest.approx([head.item()], abs=1e-9)
    assert column("out", "router_z_loss") == pytest.approx([router.item()], abs=1e-9)
    assert column("out", "loss") == pytest.approx([loss.item()], abs=1e-9)
    wanted = in_our_names((name, weight.grad) for name, weight in model.named_parameters())
    assert largest_error(gradients_of("out"), wanted) < 1e-9


def test_an_export_averages_checkpoints():
    save_model("model")
    save_tokens()
    train("out", PRETRAINED, "steps: 3 checkpoint { every_steps: 1 }", ranks=2)
    singles = []
    for step in (1, 2, 3):
        trainer("export", "--out=out", f"--to=step{step}", f"--step={step}")
        singles.append(load_model(f"step{step}").state_dict())
    trainer("export", "--out=out", "--to=mean", "--average_with=1,out/checkpoints/ep0-ba2,3")
    wanted = {name: sum(one[name].double() for one in singles) / 3 for name in singles[0]}
    assert largest_error(load_model("mean").state_dict(), wanted) < 1e-7


def scores_of(model, tokenizer, questions):
    """Each choice in a forward pass of its own."""
    right = {"acc": 0, "acc_norm": 0}
    for question in questions:
        start = len(tokenizer(question["query"]).input_ids)
        sums = []
        for choice in question["choices"]:
            ids = torch.tensor(tokenizer(f"{question['query']} {choice}").input_ids)
            with torch.no_grad():
                chances = model(ids[None, :-1]).logits[0].log_softmax(-1)
            sums.append(chances.gather(1, ids[1:, None])[start - 1 :].sum())
        lengths = torch.tensor([len(choice) for choice in question["choices"]])
        right["acc"] += torch.stack(sums).argmax().item() == question["gold"]
        right["acc_norm"] += (torch.stack(sums) / lengths).argmax().item() == question["gold"]
    return {name: count / len(questions) for name, count in right.items()}


def test_multiple_choice_scores_under_a_mesh():
    tokenizer = save_tiny_model()
    words = ["pear", "fig", "naïve", "kiwi", "plum", "an apple", "lime"]
    questions = [
        {"query": f"{i} is a", "choices": (words * 2)[i % 7 :][: 2 + i % 4], "gold": i % 2}
        for i in range(41)
    ]
    write_lines("questions.jsonl", questions)
    write_lines("text.jsonl", [{"text": " ".join(words)}] * 9)
    data = """data { files: 'text.jsonl' sequence_length: 40 global_batch_size: 3
        choice_sets { name: 'fruit' files: 'questions.jsonl' max_questions: 37 } }"""
    wanted = scores_of(load_model("model"), tokenizer, questions[:37])
    assert wanted["acc"] != wanted["acc_norm"]
    for i, axis in enumerate(["tensor", "pipeline", "context"]):
        mesh = f"parallelism {{ {axis} {{ degree: 2 }} }}"
        train(f"out{i}", TINY, data, UNCHANGED, mesh, ranks=4)
        assert {name: column(f"out{i}", f"fruit/{name}")[0] for name in wanted} == wanted


def test_bits_per_byte_with_the_real_tokenizer(smollm2):
    text = "Un café, s'il vous plaît. 北京 is far\n\n  away: 12,345 km."
    write_lines("held-out.jsonl", [{"text": text}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    ids = torch.tensor([tokenizer(text).input_ids])
    with torch.no_grad():
        nats = loss_of(load_model(smollm2), ids).item() * (ids.numel() - 1)
    target_bytes = len(text.encode()) - len(tokenizer.decode(ids[0, :1]).encode())
    config = f"""model {{ pretrained: '{smollm2}' }}
        parallelism {{ data {{ param_dtype: FLOAT32 }} }}
        data {{ validation_sets {{ name: 'text' files: 'held-out.jsonl' }}
            sequence_length: {ids.numel() - 1} }}"""
    said = trainer("eval", "--ranks=1", f"--set={config}")
    assert f"{nats / math.log(2) / target_bytes:.4f}" in said

"""Fine-tuning from files as users have them: DPO against TRL, and the real SmolLM2 from the Hub."""

import json
import math
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from models import ONE_STEP, gradients_of, largest_error, load_model, save_model
from programs import column, train, trainer
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
PAIRS = [("2+2?", "Four.", "Five, surely."), ("Hi", "Hello there!", "No"), ("Sky?", "Blue", "Red")]
TINY = "model { pretrained: 'model' } parallelism { data { param_dtype: FLOAT32 } }"


def turn(role, content):
    return {"role": role, "content": content}


def chat(question, answer):
    return {"messages": [turn("user", question), turn("assistant", answer)]}


def write_lines(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def save_tiny_model(template=TEMPLATE, eos="<end>"):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    raw = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    raw.add_special_tokens(["<turn>", "<end>", "<eod>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token=eos, pad_token="<eod>", chat_template=template
    )
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    save_model("model", vocab_size=len(tokenizer), **ids)
    tokenizer.save_pretrained("model")
    return tokenizer


def preference_records():
    return [
        {
            "prompt": [turn("user", prompt)],
            "chosen": [turn("assistant", chosen)],
            "rejected": [turn("assistant", rejected)],
        }
        for prompt, chosen, rejected in PAIRS
    ]


@pytest.mark.parametrize("lora", ["", "lora { rank: 4 alpha: 8 }"])
def test_dpo_has_the_loss_gradients_and_metrics_of_trl(lora):
    """The first step moves the model off its reference, and the second, resumed, is compared."""
    tokenizer = save_tiny_model()
    write_lines("pairs.jsonl", preference_records())
    config = f"""{TINY} {lora} loss {{ dpo {{ beta: 0.3 }} }}
        data {{ files: 'pairs.jsonl' sequence_length: 130 global_batch_size: 2 shuffle: false }}
        optimizer {{ learning_rate: 3e-3 schedule {{ decay: CONSTANT }} }}"""
    said = train("out", config, ONE_STEP)
    assert "2 samples of 130 tokens" in said
    assert column("out", "loss") == pytest.approx([math.log(2)], abs=1e-6)
    trainer("export", "--out=out", "--to=policy", *["--adapter"] * bool(lora))
    train("out", config, ONE_STEP, "steps: 2 checkpoint { keep_last: 1 }", ranks=2)

    if lora:
        policy = peft.PeftModel.from_pretrained(load_model("model"), "policy", is_trainable=True)
    else:
        policy = load_model("policy")
    peer = trl.DPOTrainer(
        model=policy,
        ref_model=load_model("model"),
        args=trl.DPOConfig(
            "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
        ),
        train_dataset=datasets.Dataset.from_list(preference_records()),
        processing_class=tokenizer,
    )
    loss = peer.compute_loss(policy.train(), peer.data_collator(list(peer.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.01
    assert column("out", "loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    for ours, theirs in (("reward_margin", "margins"), ("reward_accuracy", "accuracies")):
        wanted = peer._metrics["train"][f"rewards/{theirs}"][0]
        assert column("out", ours)[1] == pytest.approx(wanted, abs=1e-5)
    wanted = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in policy.named_parameters()
        if weight.grad is not None
    }
    error = largest_error(gradients_of("out"), wanted)
    print(f"Loss off by {abs(column('out', 'loss')[1] - loss.item()):.1e}, gradients {error:.1e}")
    assert error < 1e-5


def test_pairs_and_dpo_need_each_other():
    save_tiny_model()
    write_lines("pairs.jsonl", preference_records())
    write_lines("chats.jsonl", [chat("Hi", "Hello")])
    assert "Set loss { dpo {} }" in train("a", TINY, "data { files: 'pairs.jsonl' }", status=2)
    said = train("b", TINY, "data { files: 'chats.jsonl' } loss { dpo {} }", status=2)
    assert 'needs records with "chosen" and "rejected"' in said


def test_a_base_model_learns_a_template_and_exports_with_it_and_its_end_of_turn():
    save_tiny_model(template=None, eos="<eod>")
    Path("chat.jinja").write_text(TEMPLATE)
    write_lines("data/a/b/one.jsonl", [chat(f"Hello {i}", "<Hi>") for i in range(30)])
    config = f"""{TINY} steps: 60 validate_every_steps: 30 optimizer {{ learning_rate: 1e-2 }}
        data {{ files: 'data/**/*.jsonl' chat_template: 'chat.jinja' validation_share: 0.2 }}
        generate {{ prompts: 'Hello 7' chat: true temperature: 0 }}"""
    said = train("out", config, ranks=2)
    assert "<turn>assistant:«<Hi><end>»" in said
    assert "% full" in said
    assert column("out", "generations")[-1] == [{"prompt": "Hello 7", "text": "<Hi>"}]
    assert "<dd>&lt;Hi&gt;</dd>" in Path("out/report.html").read_text()
    assert column("out", "validation_token_accuracy")[-1] == 1

    Path("chat.jinja").unlink()
    shutil.rmtree("model")
    assert trainer("generate", "--out=out", "--chat", "--prompt=Hello 3") == "<Hi>\n"
    trainer("export", "--out=out", "--to=tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    prompt = tokenizer.apply_chat_template(
        [turn("user", "Hello 3")], add_generation_prompt=True, return_tensors="pt"
    )
    ids = load_model("tuned").generate(prompt.input_ids, max_new_tokens=20)
    assert tokenizer.decode(ids[0]).endswith("assistant:<Hi><end>")


def test_text_goes_through_the_tokenizer_and_is_judged_as_transformers_would():
    tokenizer = save_tiny_model()
    Path("train.txt").write_text("é is two bytes. " * 40)
    Path("held-out.txt").write_text("Its text is held out, and is read as it is, too.")
    data = "data { files: 'train.txt' validation_files: 'held-out.txt' sequence_length: 48 }"
    train("out", TINY, data, "steps: 30 optimizer { learning_rate: 1e-2 }")
    trainer("export", "--out=out", "--to=tuned")
    ids = torch.tensor(
        [[*tokenizer.encode(Path("held-out.txt").read_text()), tokenizer.eos_token_id]]
    )
    outputs = load_model("tuned")(ids, labels=ids)
    hits = outputs.logits[0, :-1].argmax(-1).eq(ids[0, 1:]).double().mean().item()
    assert 0 < hits < 1
    assert column("out", "validation_token_accuracy") == pytest.approx([hits])
    assert column("out", "validation_perplexity") == pytest.approx(
        [outputs.loss.exp().item()], rel=1e-4
    )
    both = "data { files: '*.txt' validation_files: 'held-out.txt' }"
    assert "held-out.txt is in data.files too" in train("leak", TINY, both, status=2)


def test_a_config_names_the_field_to_train_on():
    save_tiny_model()
    write_lines("both.jsonl", [{"text": "a" * 50, "body": "b" * 90}])
    data = "data { files: 'both.jsonl' field: 'body' sequence_length: 10 global_batch_size: 1 }"
    train("out", TINY, data, "epochs: 1")
    assert column("out", "step")[-1] == 9


def test_a_resume_keeps_the_choices_and_the_tokens_and_refuses_other_chats():
    save_tiny_model()
    write_lines("chats.jsonl", [chat("Say it", "it " * n) for n in (1, 9, 130, 40, 70)])
    config = "model { pretrained: 'model' } data { files: 'chats.jsonl' } lora {}"
    said = train("out", config, "epochs: 4 max_seconds: 0.001", status=75)
    assert "after step 1 of" in said
    said = train("out", config, "epochs: 4")
    assert "chats.jsonl (cached)" in said
    assert "448 tokens" in said
    train("whole", config, "epochs: 4")
    assert column("out", "loss") == column("whole", "loss")
    assert 'files: "chats.jsonl"' in Path("out/config.textproto").read_text()
    write_lines("chats.jsonl", [chat("Say it", "it")])
    assert "Cannot resume" in train("out", config, "epochs: 9", status=2)


def test_tokenize_is_a_command_and_runs_on_a_python_of_ones_own(monkeypatch):
    save_tiny_model()
    write_lines("chats.jsonl", [chat("Hi", "Hello")])
    monkeypatch.setenv("TESSERA_PYTHON", "no-such-python")
    flags = ["tokenize", "chats.jsonl", "--tokenizer=model", "--out=t.npy"]
    assert "TESSERA_PYTHON is no-such-python" in trainer(*flags, status=2)
    monkeypatch.setenv("TESSERA_PYTHON", "python")
    assert "«Hello<end>»" in trainer(*flags)


def test_a_hub_id_is_pinned_and_generates_the_tokens_of_transformers(smollm2, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(
        [turn("user", "Who are you?")], add_generation_prompt=True, return_tensors="pt"
    )
    ids = load_model(smollm2).generate(**prompt, max_new_tokens=48, do_sample=False)
    wanted = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    model = f"model {{ pretrained: '{SMOLLM2}' }}"
    flags = ["--chat", "--prompt=Who are you?", "--max_tokens=48"]
    assert trainer("generate", f"--set={model}", *flags) == wanted + "\n"

    write_lines("chats.jsonl", [chat("Hi", "Hello")])
    config = model + "data { files: 'chats.jsonl' sequence_length: 64 } lora {}"
    train("out", config)
    commit = Path(smollm2).name
    assert f'revision: "{commit}"' in Path("out/config.textproto").read_text()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    train("out", config, "epochs: 2 model { revision: 'main' }")
    newer = f"epochs: 3 model {{ revision: '{'0' * 40}' }}"
    assert "model.revision was" in train("out", config, newer, status=2)
    trainer("export", "--out=out", "--to=adapter", "--adapter")
    assert len(load_file("adapter/adapter_model.safetensors")) == 30 * 7 * 2
    named = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (named["base_model_name_or_path"], named["revision"]) == (SMOLLM2, commit)

    monkeypatch.setenv("HF_HOME", str(Path("empty").absolute()))
    assert f"hf download {SMOLLM2}" in train("offline", config, status=2)
    Path("HuggingFaceTB").mkdir()
    assert f"There is no folder {SMOLLM2}" in train("local", config, status=2)

"""//tools:tokenize, against the tokenizer itself."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from chat_templates import examples_of, run_tool
from models import ONE_STEP, gradients_of, largest_error, load_model, save_model
from programs import RUNFILES, column, tokenize, train

TEXT = (RUNFILES / "tests/interop/test_tokenize.py").read_text()
TEXTS = ["Ça va ?\nOui.", "  two  spaces", "日本語 \u2028 and a line separator"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# It has no prompt that asks for an answer.
BARE_TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"


def chat(*contents):
    return [
        {"role": "assistant" if turn % 2 else "user", "content": content}
        for turn, content in enumerate(contents)
    ]


CHATS = [
    chat("hi", "hi", "Ça va ?", "Oui"),
    chat("import", "json"),
    chat("a", "b"),
    chat("test", "the tokenizer itself"),
]


def save_tokenizer(kind="bytes"):
    """Its kind is that of GPT-2, or that of Llama 2."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = []
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    backend.train_from_iterator(
        [TEXT],
        tokenizers.trainers.BpeTrainer(
            vocab_size=400,
            initial_alphabet=alphabet,
            special_tokens=["<s>", "</s>", "<turn>", "<end>"],
            show_progress=False,
        ),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained("model")
    return tokenizer


def lines_of(key, values):
    return "\n".join(json.dumps({key: value}, ensure_ascii=False) for value in values)


def test_files_as_people_save_them_give_the_same_tokens():
    tokenizer = save_tokenizer()
    lines = lines_of("text", TEXTS)
    Path("à 1.jsonl").write_text(lines + "\n\n")
    Path("à 2.JSONL").write_text(lines, encoding="utf-8-sig", newline="\r\n")
    Path("à 3.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("à 4.txt").write_text(TEXTS[0], encoding="utf-8-sig", newline="\r\n")
    assert "Documents: 10," in tokenize("à *", "--tokenizer=model", "--out=new/é e.npy")
    assert examples_of("new/é e") == [
        [*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS * 3 + TEXTS[:1]
    ]
    assert sorted(path.name for path in Path("new").iterdir()) == [
        "é e.info.json",
        "é e.npy",
        "é e.starts.npy",
    ]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_long_text_is_tokenized_as_if_at_once(kind):
    tokenizer = save_tokenizer(kind)
    text = TEXT * (1_500_000 // len(TEXT))
    Path("long.txt").write_text(text)
    run_tool("long.txt", "--tokenizer=model", "--out=long.npy")
    assert np.array_equal(np.load("long.npy"), [*tokenizer.encode(text), tokenizer.eos_token_id])


def test_a_token_that_spans_a_cut_loses_no_text():
    vocabulary = {"</s>": 0, "a": 1, "\n": 2, "\na": 3}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\n", "a")])).save("joins.json")
    text = "a\n" * 300_000
    Path("long.txt").write_text(text)
    run_tool("long.txt", "--tokenizer=joins.json", "--eos=</s>", "--out=long.npy")
    pieces = list(vocabulary)
    assert "".join(pieces[i] for i in np.load("long.npy")).removesuffix("</s>") == text


def test_ids_beyond_16_bits_do_not_wrap():
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(70_001)}, "w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save("words.json")
    Path("a.jsonl").write_text('{"body": "w70000 w40000"}')
    flags = ["a.jsonl", "--tokenizer=words.json", "--out=a.npy", "--field=body"]
    assert "--eos" in run_tool(*flags, status=2)
    run_tool(*flags, "--eos=w1")
    assert examples_of("a") == [[70_000, 40_000, 1]]


def test_the_class_that_a_folder_names_does_not_overrule_its_tokenizer_json():
    wanted = save_tokenizer().encode(TEXTS[0])
    path = Path("model/tokenizer_config.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    Path("a.txt").write_text(TEXTS[0])
    run_tool("a.txt", "--tokenizer=model", "--out=a.npy")
    assert np.load("a.npy")[:-1].tolist() == wanted


def test_tools_that_the_template_drops_are_refused():
    save_tokenizer()
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    for line in (
        {"messages": CHATS[1], "tools": [{"name": "add"}]},
        {"messages": [*chat("1+1"), call]},
    ):
        Path("a.jsonl").write_text(json.dumps(line))
        assert "leaves out the tool" in run_tool(
            "a.jsonl", "--tokenizer=model", "--out=a.npy", status=2
        )


def check_chats(tokenizer, end):
    for messages, ids, mask in zip(
        CHATS, examples_of("chats"), examples_of("chats", ".mask"), strict=True
    ):
        assert ids == [
            *tokenizer.apply_chat_template(messages, return_dict=False),
            *([] if end == tokenizer.eos_token else [tokenizer.eos_token_id]),
        ]
        assert tokenizer.decode(np.array(ids)[mask].tolist()) == "".join(
            message["content"] + end for message in messages[1::2]
        )


@pytest.mark.parametrize("template", [TEMPLATE, BARE_TEMPLATE], ids=["usual", "bare"])
def test_only_the_assistants_turns_are_labelled(template):
    tokenizer = save_tokenizer()
    Path("chats.jsonl").write_text(lines_of("messages", CHATS))
    Path("own.jinja").write_text(template)
    run_tool("chats.jsonl", "--tokenizer=model", "--out=chats.npy", "--chat_template=own.jinja")
    check_chats(tokenizer, "<end>")


def test_smollm2s_own_template_labels_the_assistants_turns(smollm2):
    Path("chats.jsonl").write_text(lines_of("messages", CHATS))
    run_tool("chats.jsonl", f"--tokenizer={smollm2}", "--out=chats.npy")
    check_chats(transformers.AutoTokenizer.from_pretrained(smollm2), "<|im_end|>")


@pytest.mark.parametrize(
    "fields", [{}, {"family": "mistral", "sliding_window": 6}], ids=["llama", "window"]
)
def test_packed_chats_train_as_each_alone_does_in_transformers(fields):
    save_tokenizer()
    save_model("model", vocab_size=400, **fields)
    Path("chats.jsonl").write_text(lines_of("messages", CHATS))
    run_tool("chats.jsonl", "--tokenizer=model", "--out=chats.npy")
    model = load_model("model")
    terms = []
    for ids, mask in zip(examples_of("chats"), examples_of("chats", ".mask"), strict=True):
        logits = model(torch.tensor([ids[:-1]])).logits[0]
        terms.append(
            torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")[
                mask[1:]
            ]
        )
    loss = torch.cat(terms).mean()
    loss.backward()
    length = max(
        sum(len(ids) - 1 for ids in pair)
        for pair in (examples_of("chats")[:2], examples_of("chats")[2:])
    )
    layouts = {1: "", 4: "tensor { degree: 2 }", 8: "context { degree: 4 } pipeline { degree: 2 }"}
    for ranks, layout in layouts.items():
        said = train(
            f"out{ranks}",
            ONE_STEP,
            f"model {{ pretrained: 'model' }} parallelism {{ {layout} }}",
            f"data {{ files: 'chats.npy' pack: true sequence_length: {length} }}",
            "data { global_batch_size: 2 }",
            ranks=ranks,
        )
        assert ", 2 samples of" in said
        assert column(f"out{ranks}", "loss") == pytest.approx([loss.item()], abs=1e-5)
        wanted = {name: weight.grad for name, weight in model.named_parameters()}
        assert largest_error(gradients_of(f"out{ranks}"), wanted) < 1e-4


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": "cut', "Each line must be one whole JSON object"),
        (b'{"body": "a"}', 'There is no field "text" or "messages"'),
        (b'{"text": "caf\xe9"}', "This is not text in UTF-8"),
        (
            b'{"messages": [{"role": "user", "content": "a"}]}',
            'No message has the role "assistant"',
        ),
    ],
)
def test_a_bad_line_is_named_and_the_old_file_stays(line, message):
    save_tokenizer()
    Path("a.jsonl").write_bytes(b'{"text": "a"}\n' + line)
    Path("a.npy").write_text("old")
    flags = ["a.jsonl", "--tokenizer=model", "--out=a.npy"]
    assert "give --overwrite" in tokenize(*flags, status=2)
    assert f"a.jsonl:2: {message}" in tokenize(*flags, "--overwrite", status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "a.npy", "model"]
    assert Path("a.npy").read_text() == "old"

"""The token files that for_trainer.py makes of multiple-choice questions."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from chat_templates import examples_of, info_of, save_form, write_lines
from test_for_trainer import serve

REQUEST = {
    "command": "choices",
    "files": ["a.jsonl"],
    "tokenizer": "model",
    "cache": "cache",
    "max_questions": 0,
    "max_length": 0,
}
PLAIN = {"query": "Ice is", "choices": ["hot", "très cold"], "gold": 1}
HELLASWAG = {
    "activity_label": "Tea",
    "ctx_a": "[header] How to brew [title] Boil water.",
    "ctx_b": "then BOB",
    "endings": [" pours [substeps] it. ", "naps [title] Wake."],
    "label": "1",
}
LABELLED = {"text": ["Ice", "Fire"], "label": ["1", "2"]}
ARC = {"question": "Hot?", "choices": LABELLED, "answerKey": "2"}
ORIGINAL_ARC = {
    "question": {
        "stem": "Hot?",
        "choices": [{"text": "Ice", "label": "A"}, {"text": "Fire", "label": "B"}],
    },
    "answerKey": "B",
}
MMLU = {"question": "1+1? ", "subject": "easy_sums", "choices": list("1234"), "answer": 1}


def tokenize(*records, **fields):
    """The name of the files, without their endings."""
    if records:
        write_lines("a.jsonl", records)
    return serve(REQUEST | fields)["tokens"].removesuffix(".npy")


def requests_of(tokenizer, name):
    """Each example's context and continuation."""
    requests = []
    for ids, mask in zip(examples_of(name), examples_of(name, ".mask"), strict=True):
        assert mask == sorted(mask) and not mask[0] and mask[-1]
        first = mask.index(True)
        requests.append((tokenizer.decode(ids[:first]), tokenizer.decode(ids[first:])))
    return requests


def questions_of(name):
    return json.loads(Path(f"{name}.questions.json").read_text())


def test_each_form_is_worded_as_by_the_harness():
    tokenizer = save_form("qwen2.5")
    asked = "Question: Hot?\nAnswer:"
    forms = [
        (PLAIN, "Ice is", ["hot", "très cold"]),
        (HELLASWAG, "Tea: How to brew. Boil water. Then bob", ["pours it.", "naps. Wake."]),
        (ARC, asked, ["Ice", "Fire"]),
        (ORIGINAL_ARC, asked, ["Ice", "Fire"]),
        ({"goal": "Hot?", "sol1": "Ice", "sol2": "Fire", "label": 1}, asked, ["Ice", "Fire"]),
        ({"question_stem": "Hot", "choices": LABELLED, "answerKey": " 2"}, "Hot", ["Ice", "Fire"]),
        (
            MMLU,
            "The following are multiple choice questions (with answers) about easy sums.\n\n"
            "1+1?\nA. 1\nB. 2\nC. 3\nD. 4\nAnswer:",
            list("ABCD"),
        ),
    ]
    name = tokenize(*(record for record, _, _ in forms))
    assert requests_of(tokenizer, name) == [
        (f"<s>{context}", f" {choice}") for _, context, choices in forms for choice in choices
    ]
    assert questions_of(name) == {
        "gold": [1] * len(forms),
        "lengths": [list(map(len, choices)) for _, _, choices in forms],
    }
    info = info_of(name)
    assert (info["kind"], info["examples"], info["end_of_turn_ids"]) == ("chats", 16, [])


def test_trailing_space_is_scored_and_bos_comes_once():
    tokenizer = save_form("qwen2.5")
    name = tokenize(*(PLAIN | {"query": query} for query in ("Ice\n", "", "<s>Ice")))
    assert requests_of(tokenizer, name)[::2] == [
        ("<s>Ice", "\n hot"),
        ("<s>", " hot"),
        ("<s>Ice", " hot"),
    ]
    assert questions_of(name)["lengths"] == [[3, 9]] * 3


def test_a_context_keeps_its_own_tokens_and_an_empty_one_is_eos():
    vocabulary = {"</s>": 0, "a": 1, "b": 2, " ": 3, "a ": 4, "a b": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", " "), ("a ", "b")]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained("model")
    record = {"query": "a", "choices": ["a", "bb"], "gold": 0}
    name = tokenize(record, record | {"query": ""})
    assert examples_of(name) == [[1, 1], [1, 2], [0, 3, 1], [0, 3, 2, 2]]
    write_lines("a.jsonl", [record | {"choices": ["a", "b"]}])
    assert "a.jsonl:1: Choice 2 of 2 adds no token" in serve(REQUEST, 2)


def test_a_long_request_loses_its_start():
    tokenizer = save_form("qwen2.5")
    name = tokenize(PLAIN | {"choices": ["hot", "cold"]}, max_length=5)
    assert requests_of(tokenizer, name) == [("is", " hot"), ("s", " cold")]
    said = serve(REQUEST | {"max_length": 4}, 2)
    assert "a.jsonl:1: Choice 2 of 2 has 5 tokens, but the sequence length is 4" in said


def test_the_limits_are_in_the_caches_key():
    save_form("qwen2.5")
    write_lines("a.jsonl", [PLAIN, PLAIN | {"gold": 0}])
    write_lines("b.jsonl", [ARC, ARC])
    request = REQUEST | {"files": ["a.jsonl", "b.jsonl"]}
    first = serve(request)
    assert not first["cached"] and serve(request) == first | {"cached": True}
    assert not serve(request | {"max_length": 20})["cached"]
    assert questions_of(tokenize(**request | {"max_questions": 3}))["gold"] == [1, 0, 1]


@pytest.mark.parametrize("record", [PLAIN, HELLASWAG, ARC, MMLU])
def test_tables_give_the_same_tokens(record):
    save_form("qwen2.5")
    expected = tokenize(record)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()]
        csv.writer(file).writerows([record, cells])
    for table in ("a.parquet", "a.csv"):
        name = tokenize(files=[table])
        assert examples_of(name) == examples_of(expected)
        assert questions_of(name) == questions_of(expected)


@pytest.mark.parametrize(
    "record, message",
    [
        (HELLASWAG | {"label": ""}, "such as the validation split"),
        (HELLASWAG | {"label": None}, 'no answer in "label"'),
        (HELLASWAG | {"endings": ["a", "[step]"]}, "Choice 2 of 2 is empty"),
        (HELLASWAG | {"ctx_a": None}, 'no field "ctx_a"'),
        (PLAIN | {"gold": 2}, "is 2, but must be one of 0, 1"),
        (PLAIN | {"gold": True}, "is True, but must be one of 0, 1"),
        (PLAIN | {"choices": ["a"]}, "two or more strings"),
        (PLAIN | {"choices": [1, 2]}, "two or more strings"),
        (PLAIN | {"query": 3}, '"query" must be a string'),
        (PLAIN | {"query": "\ud800"}, "half of a character"),
        (ARC | {"answerKey": "C"}, "must be one of 1, 2"),
        (ARC | {"choices": ["a", "b"]}, "For a list of strings"),
        (ARC | {"choices": LABELLED | {"label": ["2"]}}, 'one "label" for each "text"'),
        (MMLU | {"choices": ["a", "b"]}, "has 4 choices"),
        (MMLU | {"choices": ["a", "b", "", "d"]}, "Choice 3 of 4 is empty"),
        ({"text": "a"}, "Write a question as"),
    ],
)
def test_a_bad_question_is_named_by_its_line(record, message):
    save_form("qwen2.5")
    write_lines("a.jsonl", [PLAIN, record])
    said = serve(REQUEST, 2)
    assert said.startswith("data.choice_sets: a.jsonl:2: ") and message in said
    assert not any(path.is_dir() for path in Path("cache").iterdir())


def test_a_request_without_questions_is_refused():
    save_form("qwen2.5")
    Path("a.jsonl").touch()
    Path("a.txt").write_text("Ice")
    for fields, message in [
        ({}, "There is no question in a.jsonl"),
        ({"files": ["a.txt"]}, "a.txt is named as plain text"),
        ({"files": ["gone.jsonl"]}, "Cannot read gone.jsonl"),
        ({"max_questions": -1}, "max_questions is -1"),
    ]:
        assert serve(REQUEST | fields, 2).startswith(f"data.choice_sets: {message}")

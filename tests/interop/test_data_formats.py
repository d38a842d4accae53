"""The files that `tokenize` reads, the share that it holds out, and its use of the cores."""

import bz2
import csv
import gzip
import json
import lzma
import os
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from chat_templates import (
    assistant,
    examples_of,
    info_of,
    labels_of,
    run_tool,
    save_form,
    user,
    write_lines,
)


def tool_chat(name, arguments):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [user('Say "é",\nplease'), assistant("", tool_calls=[call])],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


RECORDS = [
    tool_chat("tide", {"port": "Oban"}),
    tool_chat("wind", {"hour": 6}),
    {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")], "tools": None},
]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def tokenizer(in_empty_folder):
    return save_form("qwen2.5")


def save(name, records):
    """.arrow is the stream format, as datasets saves it, and .feather the file format."""
    suffix = Path(name).suffix
    if suffix == ".json":
        Path(name).write_text(json.dumps(records, indent=2), "utf-8-sig", newline="\r\n")
    elif suffix in (".csv", ".tsv"):
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
            writer.writerow(records[0])
            for record in records:
                writer.writerow(
                    json.dumps(v) if isinstance(v, list) else v for v in record.values()
                )
    elif suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name, row_group_size=2)
    elif suffix in (".arrow", ".feather"):
        table = pyarrow.Table.from_pylist(records)
        start = pyarrow.ipc.new_stream if suffix == ".arrow" else pyarrow.ipc.new_file
        with start(name, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    else:
        write_lines(name, records)


@pytest.mark.parametrize("suffix", ["ndjson", "json", "parquet", "arrow", "feather", "csv", "tsv"])
def test_every_format_and_compression_gives_the_same_tokens(suffix):
    save("a.jsonl", RECORDS)
    run_tool("a.jsonl", "--out=wanted.npy")
    save(f"a.{suffix}", RECORDS)
    for ending, compress in COMPRESSORS.items():
        Path(f"data/in{ending}").mkdir(parents=True)
        Path(f"data/in{ending}/b.{suffix}{ending}").write_bytes(
            compress(Path(f"a.{suffix}").read_bytes())
        )
    run_tool("data/**/b.*")
    for companion in "", ".mask":
        assert examples_of("out", companion) == examples_of("wanted", companion) * len(COMPRESSORS)


def test_a_null_argument_stays_unless_a_table_added_it(tokenizer):
    save("meant.jsonl", [tool_chat("tide", {"port": None})])
    save("exported.jsonl", pyarrow.Table.from_pylist(RECORDS).to_pylist()[:1])
    run_tool("meant.jsonl", "exported.jsonl")
    assert labels_of(tokenizer) == [
        [f'<tool_call>tide {{"port": {port}}}</tool_call><|im_end|>'] for port in ("null", '"Oban"')
    ]


def test_cells_are_text_unless_they_hold_messages(tokenizer):
    cells = ["007", "NA", "1e3", "null", '[{"a": 1}]', " two\nlines "]
    save("a.csv", [{"Prompt ": "Q", "completion": cell} for cell in [*cells, [assistant("A")]]])
    run_tool("a.csv")
    assert labels_of(tokenizer) == [[cell + "<|im_end|>"] for cell in [*cells, "A"]]


def test_a_json_file_is_lines_or_an_array_longer_than_a_block(tokenizer):
    texts = ['],"\\' * (number % 90 + 1) for number in range(2000)] + ["long " * 120_000]
    records = [{"text": text, "flags": [True, None, -1.5e10]} for text in texts]
    save("array.json", records)
    write_lines("lines.json", records[:3])
    run_tool("array.json", "lines.json")
    assert np.load("out.starts.npy").tolist() == [
        0,
        *np.cumsum([len(text) + 2 for text in texts + texts[:3]]),
    ]
    assert tokenizer.decode(examples_of()[1999], skip_special_tokens=True) == texts[1999]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", b'[{"text": "a"},\n{"text": b}]', "a.json:2: This is not valid JSON"),
        ("a.json", b'\n[{"text": "a"},\n{"text": "b"}', "a.json:3: This is not valid JSON"),
        ("a.json", b'[{"text": "a"}]\n[]', "a.json:2: This is not valid JSON: More follows"),
        ("a.json", b'[{"text": "a"},\n7]', "a.json:2 (record 2): Each record must be one"),
        ("a.jsonl", b'[{"text": "a"}]', "end its name with .json"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "a.jsonl:1: The record is nested too deeply"),
        ("a.jsonl", b'{"text": "\\udc00"}', "a.jsonl:1: A \\u escape is only half"),
        ("a.csv", b'text\n"a\nb"\nc,d\n', "a.csv:4: The row has 2 cells, but the header has 1"),
        ("a.csv", b'text\n"a\n', "a.csv:2: This is not valid CSV"),
        ("a.csv", b"text,text\na,b\n", "a.csv:1: Two columns have one name"),
        ("a.csv", b"prompt;completion\na;b\n", "only ['prompt;completion']"),
        ("a.csv", b"messages\nhello\n", 'a.csv:2: "messages" is a string, but not of JSON'),
        ("a.csv", b"prompt,completion\na,[{'role': 1}]", '"completion" is a string, but not of'),
        ("a.csv", b"text\ncaf\xe9\n", "a.csv:2: This is not text in UTF-8"),
        ("a.parquet", b"text\n", "Cannot read a.parquet as Parquet"),
        ("a.arrow", b"", "Cannot read a.arrow as Arrow"),
        *[
            (f"a.txt{ending}", compress(b"words " * 99)[:-6], f"Cannot read a.txt{ending}")
            for ending, compress in COMPRESSORS.items()
            if ending
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    assert message in run_tool(name, status=2)
    assert sorted(os.listdir()) == [name, "model"]


def test_a_tables_bad_row_is_named():
    save("a.parquet", [{"text": "a"}, {"text": "b"}, {"text": None}])
    assert 'a.parquet, row 3: There is no field "text"' in run_tool("a.parquet", status=2)
    save("a.parquet", [{"body": "a"}])
    assert "only ['body']" in run_tool("a.parquet", status=2)
    assert "Documents: 1," in run_tool("a.parquet", "--field=body")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_record_past_the_limit_is_refused(suffix, monkeypatch):
    monkeypatch.setattr("readers.MAX_CHARACTERS", 1000)
    save(f"a.{suffix}", [{"text": "a"}, {"text": "b" * 2000}])
    limit = csv.field_size_limit()
    assert "than the limit of 1000" in run_tool(f"a.{suffix}", status=2)
    csv.field_size_limit(limit)


def test_a_share_of_whole_records_is_held_out(tokenizer):
    save_form("qwen3")
    chats = [
        {"messages": [user(f"{n}?"), assistant("a", thinking="t"), user("b"), assistant("c")]}
        for n in range(200)
    ]
    save("a.jsonl", chats)
    save("b.parquet", chats[::-1])
    assert "out.validation.npy" in run_tool("a.jsonl", "b.parquet", "--validation_share=0.2")
    training, validation = (
        [tokenizer.decode(ids).partition("?")[0] for ids in examples_of(name)]
        for name in ("out", "out.validation")
    )
    assert not set(training) & set(validation)
    assert len(validation) == 4 * len(set(validation)) == 800 - len(training)
    assert 25 <= len(set(validation)) <= 55
    assert info_of("out.validation")["examples"] == len(validation)


@pytest.mark.parametrize("share, held_out", [(0.001, 1), (0.999, 2)])
def test_each_side_gets_a_record(share, held_out):
    save("a.jsonl", [{"text": text} for text in "abc"])
    run_tool("a.jsonl", f"--validation_share={share}")
    assert (len(examples_of()), len(examples_of("out.validation"))) == (3 - held_out, held_out)


def test_a_share_that_cannot_be_held_out_is_an_error():
    save("a.jsonl", [{"text": "same"}] * 9)
    assert "too few different records" in run_tool("a.jsonl", "--validation_share=0.5", status=2)
    assert "between 0 and 1" in run_tool("a.jsonl", "--validation_share=5", status=2)
    assert sorted(os.listdir()) == ["a.jsonl", "model"]


def test_a_long_text_is_held_out_by_pieces(tokenizer):
    words = [f"w{number}" for number in range(40_000)]
    Path("a.txt").write_text(" ".join(words))
    run_tool("a.txt", "--validation_share=0.2")
    sides = []
    for name in "out", "out.validation":
        (ids,) = examples_of(name)
        assert (ids[0], ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
        sides.append(tokenizer.decode(ids[1:-1]).split())
    assert sorted(sides[0] + sides[1]) == sorted(words)
    assert 0.08 < len(sides[1]) / len(words) < 0.35
    assert info_of() == {
        "kind": "text",
        "tokens": len(np.load("out.npy")),
        "examples": 1,
        "longest": len(np.load("out.npy")),
        "end_of_turn_ids": [],
    }


def test_the_output_and_the_first_error_do_not_depend_on_the_cores(monkeypatch):
    monkeypatch.setattr("batches.BATCH_RECORDS", 3)
    chats = [{"messages": [user("a" * (n % 7 * 300)), assistant(str(n))]} for n in range(100)]
    save("a.jsonl", [{"text": "plain"}] * 5 + chats)
    save("bad.jsonl", chats[:50] + [{}] * 50)
    outputs = []
    for cores in 1, 5:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: range(cores))
        run_tool("a.jsonl", "--validation_share=0.3")
        outputs.append({path.name: path.read_bytes() for path in Path().glob("out.*")})
        assert run_tool("bad.jsonl", status=2).startswith("bad.jsonl:51: ")
    assert outputs[0] == outputs[1] and len(outputs[0]) == 8


def test_every_core_works_and_input_is_read_only_a_little_ahead(monkeypatch):
    from workers import parallel_map

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    read, workers = [], set()
    items = (read.append(number) or number for number in range(300))
    for done, (number, worker) in enumerate(parallel_map(lambda n: (n, os.getpid()), items)):
        assert number == done and len(read) <= done + 14
        workers.add(worker)
    assert len(read) == 300 and len(workers) == 3


def test_a_worker_that_is_killed_is_an_error():
    from workers import parallel_map

    with pytest.raises(ChildProcessError, match="was killed"):
        list(parallel_map(os._exit, iter(range(9))))

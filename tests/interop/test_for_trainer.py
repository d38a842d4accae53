"""The requests that the trainer sends to for_trainer.py. Downloads use a Hub on this machine."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
import tokenizers
import transformers
from chat_templates import (
    FORMS,
    HELPERS,
    Form,
    assistant,
    examples_of,
    info_of,
    run_tool,
    save_form,
    user,
    write_lines,
)

CHATS = [{"messages": [user(f"{number}?"), assistant("Yes.")]} for number in range(20)]
TOKENIZE = {
    "command": "tokenize",
    "files": ["a.jsonl"],
    "tokenizer": "model",
    "cache": "cache",
    "field": "",
    "validation_share": 0,
}
TOKEN = "hf_not_to_be_printed"


def serve(request, status=0):
    """Within this process."""
    import for_trainer

    Path("request.json").write_text(json.dumps(request))
    reply, ended = for_trainer.serve(Path("request.json"))
    assert ended == status, reply
    return reply["error"] if status else reply


def start(request, name="run", flags=(), **environment):
    """As the trainer does."""
    Path(f"{name}.request").write_text(json.dumps(request))
    python = [sys.executable, "-B", "-E", "-s", "-X", "utf8", *flags]
    return subprocess.Popen(
        [*python, HELPERS / "for_trainer.py", f"{name}.request", f"{name}.reply"],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, name="run", status=0):
    """The reply, and what went to stderr."""
    out, error = process.communicate(timeout=300)
    assert (process.returncode, out) == (status, ""), error
    return json.loads(Path(f"{name}.reply").read_text()), error


def test_tokens_are_cached_by_content():
    save_form("qwen2.5")
    write_lines("a.jsonl", CHATS)
    request = TOKENIZE | {"validation_share": 0.3}
    first = serve(request)
    run_tool("a.jsonl", "--validation_share=0.3")
    assert not first["cached"]
    assert Path(first["tokens"]).read_bytes() == Path("out.npy").read_bytes()
    assert examples_of(first["validation"].removesuffix(".npy")) == examples_of("out.validation")

    shutil.copytree("model", "moved")
    Path("moved/config.json").write_text('{"model_type": "llama", "eos_token_id": 1}')
    Path("moved/generation_config.json").write_text("{}")
    shutil.copy("a.jsonl", "b.ndjson")
    moved = request | {"tokenizer": "moved", "files": ["b.ndjson"]}
    assert serve(moved) == first | {"cached": True}

    def is_new(request):
        return not serve(request)["cached"]

    assert is_new(TOKENIZE) and "validation" not in serve(TOKENIZE)
    Path("moved/chat_template.jinja").write_text(FORMS["gemma"].template)
    assert is_new(moved)
    write_lines("a.jsonl", CHATS[::-1])
    assert is_new(request)


def test_a_large_file_is_hashed_again_only_when_it_changes(monkeypatch):
    import cache

    monkeypatch.setattr(cache, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    digest_of, hashed = cache.digest_of, []
    monkeypatch.setattr(cache, "digest_of", lambda path: hashed.append(path) or digest_of(path))
    save_form("qwen2.5")
    path = Path("a.jsonl")
    write_lines(path, [{"text": "a"}])
    assert [serve(TOKENIZE)["cached"] for _ in range(2)] == [False, True]
    assert hashed.count(path) == 1
    before = path.stat()
    write_lines(path, [{"text": "b"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not serve(TOKENIZE)["cached"]


def test_errors_name_the_configs_fields():
    save_form(Form(None, "</s>"))
    write_lines("a.jsonl", CHATS)
    assert "a.jsonl:1: " in serve(TOKENIZE, 2) and "data.chat_template" in serve(TOKENIZE, 2)
    write_lines("a.jsonl", [{"--field": "a"}])
    assert "only ['--field']" in serve(TOKENIZE, 2) and "data.field." in serve(TOKENIZE, 2)
    write_lines("a.jsonl", [{"text": "a"}])
    assert "data.validation_share" in serve(TOKENIZE | {"validation_share": 0.5}, 2)
    assert "Cannot read gone.txt" in serve(TOKENIZE | {"files": ["gone.txt"]}, 2)
    assert not any(path.is_dir() for path in Path("cache").iterdir())


def test_records_must_have_the_field_but_a_text_file_needs_none():
    save_form("qwen2.5")
    write_lines("a.jsonl", [{"text": "a"}])
    said = serve(TOKENIZE | {"field": "body"}, 2)
    assert 'a.jsonl:1: There is no field "body"' in said and "data.field" in said
    Path("a.txt").write_text("a")
    tokens = serve(TOKENIZE | {"files": ["a.txt"], "field": "body"})["tokens"]
    assert info_of(tokens.removesuffix(".npy"))["examples"] == 1
    write_lines("a.jsonl", [{"body": "a"}, {"text": "b"}])
    assert 'a.jsonl:2: There is no field "body"' in serve(TOKENIZE | {"field": "body"}, 2)


def test_concurrent_runs_tokenize_once_and_a_hit_imports_nothing_heavy():
    save_form("qwen2.5")
    write_lines("a.jsonl", CHATS)
    processes = {name: start(TOKENIZE, name) for name in ("one", "two")}
    results = [finish(process, name) for name, process in processes.items()]
    assert sorted((reply["cached"], "Tokenizing" in said) for reply, said in results) == [
        (False, True),
        (True, False),
    ]
    reply, said = finish(start(TOKENIZE, flags=["-X", "importtime"]))
    assert reply["cached"] and all(line.startswith("import time") for line in said.splitlines())
    assert not any(f" {name}\n" in said for name in ("transformers", "numpy", "pyarrow"))


def test_sigterm_leaves_no_worker_and_no_partial_file():
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    save_form(Form(endless, "</s>"))
    write_lines("a.jsonl", CHATS)
    process = start(TOKENIZE)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    while not (list(Path("cache").glob("*.partial")) and (workers := children.read_text().split())):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert finish(process, status=1)[0] == {"error": "Interrupted."}
    assert not any(Path(f"/proc/{worker}").exists() for worker in workers)
    assert [path.suffix for path in Path("cache").iterdir()] == [".lock"]


def test_a_python_without_the_packages_says_what_to_install():
    reply, _ = finish(start({"command": "encode"}, flags=["-S"]), status=2)
    assert "pip install huggingface_hub jinja2 numpy pyarrow tokenizers" in reply["error"]


@pytest.mark.parametrize(
    "form, stops",
    [("gemma", ["<eos>", "<end_of_turn>"]), ("gpt-oss", ["<|return|>", "<|call|>"])],
)
def test_prompts_are_encoded_as_by_transformers(form, stops):
    tokenizer = save_form(form)
    request = {"command": "encode", "tokenizer": "model", "prompts": ["Ça va ?", ""], "chat": False}
    assert serve(request) == {
        "ids": tokenizer(request["prompts"]).input_ids,
        "stop_ids": [tokenizer.eos_token_id],
    }
    assert serve(request | {"chat": True}) == {
        "ids": tokenizer.apply_chat_template(
            [[user(prompt)] for prompt in request["prompts"]],
            add_generation_prompt=True,
            return_dict=False,
            strftime_now=lambda _: "2024-07-26",
        ),
        "stop_ids": tokenizer.convert_tokens_to_ids(stops),
    }


def test_a_chat_needs_a_template(gpt2):
    request = {"command": "encode", "tokenizer": gpt2, "prompts": ["Hello"], "chat": False}
    assert serve(request) == {"ids": [[15496]], "stop_ids": [50256]}
    assert "no chat template" in serve(request | {"chat": True}, 2)


def test_a_continuation_keeps_its_leading_space():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("model")
    request = {"prompts": [[0], [0], [0]], "continuations": [[1, 2], [2], []]}
    assert serve(request | {"command": "decode", "tokenizer": "model"})["texts"] == [" bc", "c", ""]


class Hub(BaseHTTPRequestHandler):
    """Serves its server's `commits` as owner/model, whose main branch is the last of them."""

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.server.tokens.append(self.headers["Authorization"])
        path = unquote(urlparse(self.path).path).removeprefix("/api/models")
        _, _, model, action, revision, *name = path.split("/")
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        files, name = self.server.commits.get(commit), "/".join(name)
        if model != "model":
            code = "GatedRepo" if model == "gated" else "RepoNotFound"
            return self.answer(401, headers=[("X-Error-Code", code)])
        if files is None:
            return self.answer(404, headers=[("X-Error-Code", "RevisionNotFound")])
        if action == "resolve":
            etag = hashlib.sha1(files[name]).hexdigest()
            status = 400 if name in self.server.broken else 200
            return self.answer(status, files[name], [("X-Repo-Commit", commit), ("ETag", etag)])
        listing = [
            {"rfilename": name, "path": name, "type": "file", "size": len(data), "oid": "0" * 40}
            for name, data in files.items()
        ]
        info = {"id": "owner/model", "sha": commit, "siblings": listing}
        self.answer(200, json.dumps(listing if action == "tree" else info).encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        """Keeps the test's output quiet."""


SIDE_FILES = ["config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"]
SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
INDEX = "model.safetensors.index.json"
OTHERS = ["consolidated.safetensors", "original/tokenizer.model", "onnx/config.json", "model.bin"]
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    files = {name: name.encode() for name in SIDE_FILES + SHARDS + OTHERS}
    files[INDEX] = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
    server.commits, server.tokens, server.broken = {OLD: files}, [], set()
    server.environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(Path("home").absolute()),
        "HF_HUB_CACHE": str(Path("home/hub").absolute()),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_TOKEN": TOKEN,
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def download(hub, status=0, offline="0", **fields):
    request = {"command": "download", "id": "owner/model", "revision": "", "weights": True}
    process = start(request | fields, **hub.environment | {"HF_HUB_OFFLINE": offline})
    reply, said = finish(process, status=status)
    assert TOKEN not in said + json.dumps(reply)
    return reply["error"] if status else reply


def test_a_download_takes_only_what_is_needed_and_then_no_network(hub):
    reply = download(hub, weights=False)
    assert reply["revision"] == OLD and Path(reply["folder"]).is_relative_to(
        Path("home").absolute()
    )
    assert sorted(os.listdir(reply["folder"])) == sorted(SIDE_FILES)
    assert "HF_HUB_OFFLINE is set" in download(hub, 2, offline="1")
    assert download(hub) == reply
    assert sorted(os.listdir(reply["folder"])) == sorted([*SIDE_FILES, *SHARDS, INDEX])
    assert f"Bearer {TOKEN}" in hub.tokens

    hub.commits[NEW] = hub.commits[OLD] | {SHARDS[1]: b"newer"}
    hub.tokens.clear()
    assert download(hub, revision=OLD) == reply and not hub.tokens
    hub.broken.add(SHARDS[1])
    assert download(hub) == reply  # Half of a newer commit does not displace a whole one.
    hub.broken.clear()
    assert download(hub)["revision"] == NEW == download(hub, offline="1")["revision"]


def test_the_command_for_another_machine_gets_all_that_is_needed(hub):
    command = shlex.split(download(hub, 2, offline="1").split("`")[1])
    assert command[:3] == ["hf", "download", "owner/model"]
    subprocess.run(
        [sys.executable, "-m", "huggingface_hub.cli.hf", *command[1:]],
        env=os.environ | hub.environment,
        check=True,
    )
    assert download(hub, offline="1")["revision"] == OLD


def test_each_refusal_has_its_own_message(hub):
    assert "is gated" in download(hub, 2, id="owner/gated")
    assert "neither a local path nor a model" in download(hub, 2, id="owner/typo")
    assert "no file or folder a/b/c" in download(hub, 2, id="a/b/c")
    assert "has no revision v9" in download(hub, 2, revision="v9")
    hub.commits[NEW] = {"config.json": b"{}", "pytorch_model.bin": b""}
    assert "has no model.safetensors" in download(hub, 2)


def test_an_adapter_is_downloaded_as_peft_loads_it(hub):
    wanted = ["adapter_config.json", "adapter_model.safetensors"]
    hub.commits[NEW] = {name: name.encode() for name in [*wanted, "adapter_model.bin"]}
    assert sorted(os.listdir(download(hub)["folder"])) == wanted


def test_tokenize_takes_an_id_of_the_hub(gpt2):
    Path("a.txt").write_text("Hello")
    run_tool("a.txt", "--tokenizer=openai-community/gpt2")
    assert examples_of() == [[15496, 50256]]
    Path("openai-community").mkdir()
    said = run_tool("a.txt", "--tokenizer=openai-community/gpt2", status=2)
    assert said == "There is no openai-community/gpt2."

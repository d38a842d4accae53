"""Serves one request of the trainer: for_trainer.py REQUEST.json REPLY.json.

The request's "command" names a function below, which gives the reply. After a failure the reply is
{"error": message}, and the status is 2 for a user's mistake and otherwise 1. Progress goes to
stderr, and nothing to stdout. Each command imports only what it needs, to keep cache hits fast.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import runtime
from errors import BadInput, printable

Json = dict[str, Any]

CONFIG_FIELDS = {
    "--chat_template": "data.chat_template",
    "--field": "data.field",
    "--validation_share": "data.validation_share",
    "--eos": '"eos_token" in its tokenizer_config.json',
}


def download(request: Json) -> Json:
    """{id, revision, weights} -> {folder, revision}"""
    runtime.require("huggingface_hub", "tqdm")
    import hub

    folder = hub.download(request["id"], request.get("revision", ""), request.get("weights", False))
    return {"folder": str(folder), "revision": folder.name}


def tokenize(request: Json) -> Json:
    """{files, tokenizer, cache, field, validation_share}
    -> {tokens, validation if a share is held out, cached}
    """
    from cache import cached_tokens
    from options import Options
    from output_paths import validation_path

    options = Options(
        files=list(map(Path, request["files"])),
        tokenizer=Path(request["tokenizer"]),
        field=request.get("field", ""),
        validation_share=float(request.get("validation_share", 0)),
    )
    tokens, is_cached = cached_tokens(options, Path(request["cache"]))
    reply = {"tokens": str(tokens), "cached": is_cached}
    if options.validation_share:
        reply["validation"] = str(validation_path(tokens))
    return reply


def choices(request: Json) -> Json:
    """{files, tokenizer, cache, max_questions, max_length} -> {tokens, cached}"""
    from cache import cached_tokens
    from options import ChoiceOptions

    try:
        options = ChoiceOptions(
            files=list(map(Path, request["files"])),
            tokenizer=Path(request["tokenizer"]),
            max_questions=request.get("max_questions", 0),
            max_length=request.get("max_length", 0),
        )
        tokens, is_cached = cached_tokens(options, Path(request["cache"]))
    except BadInput as error:
        raise error.at("data.choice_sets") from error
    return {"tokens": str(tokens), "cached": is_cached}


def encode(request: Json) -> Json:
    """{tokenizer, prompts, chat} -> {ids, stop_ids}"""
    runtime.require_tokenizing()
    from prompts import encode_prompts

    folder = Path(request["tokenizer"])
    ids, stop_ids = encode_prompts(folder, request["prompts"], request.get("chat", False))
    return {"ids": ids, "stop_ids": stop_ids}


def decode(request: Json) -> Json:
    """{tokenizer, prompts, continuations} -> {texts}"""
    runtime.require_tokenizing()
    from prompts import decode_continuations

    folder = Path(request["tokenizer"])
    return {"texts": decode_continuations(folder, request["prompts"], request["continuations"])}


COMMANDS = {command.__name__: command for command in (download, tokenize, choices, encode, decode)}


def serve(request_path: Path) -> tuple[Json, int]:
    """The reply and the exit status."""
    try:
        # A file's name need not be UTF-8.
        request = json.loads(request_path.read_text("utf-8", errors="surrogateescape"))
        return COMMANDS[request["command"]](request), 0
    except BadInput as error:
        fix = error.fix
        for flag, field in CONFIG_FIELDS.items():
            fix = fix.replace(flag, field)
        return {"error": printable(str(BadInput(error.problem, fix)))}, 2
    except KeyboardInterrupt:
        return {"error": "Interrupted."}, 1
    except Exception as error:
        return {"error": printable(f"{type(error).__name__}: {error}")}, 1


def main() -> int:
    if len(sys.argv) != 3:
        print(__doc__, file=sys.stderr)
        return 2
    runtime.set_up()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library may print.
    reply, status = serve(Path(sys.argv[1]))
    text = json.dumps(reply, ensure_ascii=False)
    Path(sys.argv[2]).write_text(text, "utf-8", errors="surrogateescape")
    return status


if __name__ == "__main__":
    sys.exit(main())

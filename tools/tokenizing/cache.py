"""Keeps token files under a hash of all that decides their content."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import runtime
from errors import BadInput
from formats import format_of
from options import ChoiceOptions, Options
from tokenizer_files import TEMPLATE_PATTERNS, TOKENIZER_PATTERNS, implied_by_model, read_object

TOKENS = "tokens.npy"
REMEMBERED_BYTES = 1 << 25  # A smaller file is hashed every time.
SETTLED_SECONDS = 3  # A file's times may be too coarse to show a change sooner.


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def version_of(path: Path) -> str:
    """It changes with every write, even one that puts the modification time back."""
    status = path.stat()
    facts = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def remembered_digest(path: Path, cache: Path) -> str:
    status = path.stat()
    if status.st_size < REMEMBERED_BYTES or time.time() - status.st_ctime < SETTLED_SECONDS:
        return digest_of(path)
    note = cache / "digests" / version_of(path)
    with suppress(OSError):
        if len(digest := note.read_text()) == 64:
            return digest
    digest = digest_of(path)
    with suppress(OSError):  # A cache that is read-only still serves.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def describe_tokenizer(folder: Path) -> dict[str, object]:
    files: dict[str, object] = {
        str(path.relative_to(folder)): digest_of(path)
        for pattern in TOKENIZER_PATTERNS + TEMPLATE_PATTERNS
        for path in folder.glob(pattern)
    }
    config = read_object(folder / "tokenizer_config.json")
    return files | {"tokenizer_config.json": config, "implied": implied_by_model(folder)}


def key_of(options: Options | ChoiceOptions, cache: Path) -> str:
    settings = {k: v for k, v in vars(options).items() if k not in ("files", "tokenizer")}
    description = {
        "files": [(format_of(path), remembered_digest(path, cache)) for path in options.files],
        "tokenizer": describe_tokenizer(options.tokenizer),
        "options": settings,
        "source": {path.name: digest_of(path) for path in Path(__file__).parent.glob("*.py")},
        "versions": runtime.versions(),
    }
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def write_tokens(options: Options | ChoiceOptions, out: Path) -> None:
    runtime.require_tokenizing()
    if isinstance(options, ChoiceOptions):
        from choice_files import tokenize_questions

        tokenize_questions(options, out)
    else:
        from corpus import tokenize_files

        tokenize_files(options, out)


def cached_tokens(options: Options | ChoiceOptions, cache: Path) -> tuple[Path, bool]:
    """The token file, and whether it was there already or made by another process."""
    try:
        for path in options.files:
            if path.exists() and not path.is_file():
                raise BadInput(f"{path} is not a regular file.")
        versions = list(map(version_of, options.files))
        folder = cache / key_of(options, cache)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from error
    if (folder / TOKENS).exists():
        return folder / TOKENS, True
    cache.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another process that tokenizes the same data.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / TOKENS).exists():
            return folder / TOKENS, True
        partial = folder.with_suffix(".partial")
        for leftover in partial, folder:  # Of a run that was killed, or of a half-deleted entry.
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            write_tokens(options, partial / TOKENS)
            for path, version in zip(options.files, versions, strict=True):
                if version_of(path) != version:
                    raise BadInput(f"{path} changed while it was tokenized.", "Start again.")
            os.rename(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder / TOKENS, False

"""Reads the documents of text files and JSON Lines files, a piece at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

PIECE_CHARACTERS = 1 << 18
MOST_CHARACTERS = 1 << 26  # Of a line of JSON, or of text with no place to cut it.
# Where to cut a long text, by preference. No common tokenizer joins anything across the place
# before a space between two words, and few across that after a lone line break.
CUTS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\S)"))
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # The surrogates stand for bytes that are no UTF-8.
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}


class BadInput(Exception):
    """What the user can mend."""


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a long one."""

    text: str
    before: str = ""  # The end of the piece before it.
    is_last: bool = True


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any
    place: str


Document = Text | Chat


def read_text(stream: TextIO, path: Path) -> Iterator[Text]:
    held, before, line = "", "", 1
    while block := stream.read(PIECE_CHARACTERS):
        if bad := NOT_TEXT.search(block):
            line += block.count("\n", 0, bad.start())
            raise BadInput(f"{path}:{line}: This is not text in UTF-8. Save the file as UTF-8.")
        if line == 1 and not held and re.match(r'\{\s*"\w+"\s*:.*\}\s*\n\{\s*"', block):
            raise BadInput(f"{path} looks like JSON Lines. If it is, end its name with .jsonl.")
        line += block.count("\n")
        held += block
        cuts = (pattern.search(held, len(held) - len(block)) for pattern in CUTS)
        if len(held) > PIECE_CHARACTERS and (cut := next(filter(None, cuts), None)):
            yield Text(held[: cut.start()], before, is_last=False)
            before, held = held[max(0, cut.start() - 32) : cut.start()], held[cut.start() :]
        if len(held) > MOST_CHARACTERS:
            raise BadInput(f"{path}:{line}: {MOST_CHARACTERS} characters come without a break.")
    if held:
        yield Text(held, before)


def check_messages(messages: Any, place: str) -> None:
    if not isinstance(messages, list) or not messages:
        raise BadInput(f'{place}: "messages" must be a list that is not empty.')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise BadInput(f'{place}: Message {number} must have a "role" and a "content".')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise BadInput(f'{place}: The "content" of message {number} must be a string.')
    if not any(message["role"] == "assistant" for message in messages):
        raise BadInput(
            f'{place}: No message has the role "assistant", so there is nothing to learn.'
        )


def parse_line(line: str, place: str, field: str | None) -> Document:
    if len(line) > MOST_CHARACTERS:
        raise BadInput(
            f"{place}: The line is longer than the limit of {MOST_CHARACTERS} characters."
        )
    if NOT_TEXT.search(line):
        raise BadInput(f"{place}: This is not text in UTF-8. Save the file as UTF-8.")
    try:
        record = json.loads(line.removeprefix("\ufeff"))  # Joined files keep their marks.
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise BadInput(f"{place}: Each line must be one whole JSON object: {cause}.") from error
    if not isinstance(record, dict):
        raise BadInput(f'{place}: Each line must be one JSON object, such as {{"text": "..."}}.')
    key = field or ("messages" if record.get("messages") is not None else "text")
    if key not in record:
        wanted = f'"{field}"' if field else '"text" or "messages"'
        raise BadInput(
            f"{place}: There is no field {wanted}, only {list(record)[:8]}. Name one with --field."
        )
    value = record[key]
    if re.search(r"\\u[dD]", line) and re.search(
        "[\ud800-\udfff]", json.dumps(record, ensure_ascii=False)
    ):
        raise BadInput(f"{place}: A \\u escape is only half of a character.")
    if isinstance(value, str) and key != "messages":
        return Text(value)
    if not isinstance(value, list) and key != "messages":
        raise BadInput(f'{place}: "{key}" must be a string, or a list of messages.')
    check_messages(value, place)
    return Chat(value, record.get("tools"), place)


def read_lines(stream: TextIO, path: Path, field: str | None) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: stream.readline(MOST_CHARACTERS + 1), ""), 1):
        if line.strip():
            yield parse_line(line, f"{path}:{number}", field)


def is_json(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in JSON_SUFFIXES


def read_documents(
    path: Path, field: str | None, advance: Callable[[int], object]
) -> Iterator[Document]:
    """`advance` gets the number of the file's bytes that each has taken."""
    try:
        with path.open("rb") as raw:
            source = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
            stream = io.TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
            done = 0
            for document in (
                read_lines(stream, path, field) if is_json(path) else read_text(stream, path)
            ):
                if raw.seekable():
                    advance(raw.tell() - done)
                    done = raw.tell()
                yield document
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error

"""Opens a file of any format, and reads its records or its text a little at a time."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import runtime
from errors import BadInput, brief
from formats import format_of
from records import FIELDS, Row, Text

BLOCK_CHARACTERS = 1 << 18
MAX_CHARACTERS = 1 << 26  # Of a record, or of text with no place to cut it.
# Where to cut a long text, by preference. No common tokenizer joins anything across the place
# before a space between two words, and few across that after a lone line break.
CUTS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\S)"))
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # The surrogates stand for bytes that are no UTF-8.
NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Piece:
    """A part of a text file that is too long to tokenize at once."""

    text: str
    before: str  # The end of the piece before it.
    is_last: bool


def check_text(block: str, path: Path, line: int) -> None:
    """`block` starts on that line of the file."""
    if ("\0" in block or not block.isascii()) and (bad := NOT_TEXT.search(block)):
        line += block.count("\n", 0, bad.start())
        cause = ": it has a NUL character" if bad.group() == "\0" else ""
        raise BadInput(
            f"{path}:{line}: This is not text in UTF-8{cause}.", "Save the file as UTF-8."
        )


def too_long(path: Path, line: int, what: str) -> BadInput:
    return BadInput(
        f"{path}:{line}: The {what} is longer than the limit of {MAX_CHARACTERS} characters.",
        "Split it into several records.",
    )


def read_text(stream: TextIO, path: Path, piece_characters: int) -> Iterator[Text | Piece]:
    held: list[str] = []
    size, before, line = 0, "", 1
    block = stream.read(BLOCK_CHARACTERS)
    if re.match(r'\{\s*"\w+"\s*:.*\}\s*\n\{\s*"', block):
        raise BadInput(f"{path} looks like JSON Lines.", "If it is, end its name with .jsonl.")
    while block:
        check_text(block, path, line)
        line += block.count("\n")
        for start in range(0, len(block), piece_characters):
            part = block[start : start + piece_characters]
            if held and (cut := next(filter(None, (c.search(part) for c in CUTS)), None)):
                text = "".join(held) + part[: cut.start()]
                yield Piece(text, before, is_last=False)
                held, size, before, part = [], 0, text[-32:], part[cut.start() :]
            held.append(part)
            size += len(part)
        if size > MAX_CHARACTERS:
            raise BadInput(f"{path}:{line}: {MAX_CHARACTERS} characters come without a break.")
        block = stream.read(BLOCK_CHARACTERS)
    if held:
        yield Piece("".join(held), before, is_last=True) if before else Text("".join(held))


def checked_lines(stream: TextIO, path: Path, number: int = 1, start: str = "") -> Iterator[str]:
    """`start` has already been read of the first line, whose number is `number`."""
    while line := start + stream.readline(MAX_CHARACTERS + 1):
        if len(line) > MAX_CHARACTERS:
            raise too_long(path, number, "line")
        check_text(line, path, number)
        yield line
        number, start = number + 1, ""


def read_json_lines(stream: TextIO, path: Path, first: int = 1, start: str = "") -> Iterator[Row]:
    name = str(path)
    for number, line in enumerate(checked_lines(stream, path, first, start), first):
        if not line.isspace():
            yield Row(f"{name}:{number}", line, len(line))


class JsonArray:
    """Splits an array, whose "[" has been read, into its elements without holding all of it."""

    def __init__(self, stream: TextIO, path: Path, line: int) -> None:
        self._stream = stream
        self._path = path
        self._line = line  # Of `_position`.
        self._held = ""
        self._position = 0
        self._decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        rest = self._held[self._position :]
        block = self._stream.read(max(BLOCK_CHARACTERS, len(rest)))
        check_text(block, self._path, self._line + rest.count("\n"))
        self._held, self._position = rest + block, 0
        return bool(block)

    def _take(self, end: int) -> str:
        taken, self._position = self._held[self._position : end], end
        self._line += taken.count("\n")
        return taken

    def _peek(self) -> str:
        """Skips white space. At the end of the file it gives ""."""
        while not (found := NOT_SPACE.search(self._held, self._position)):
            self._take(len(self._held))
            if not self._read_more():
                return ""
        self._take(found.start())
        return found.group()

    def _invalid(self, cause: object, lines_on: int = 0) -> BadInput:
        return BadInput(
            f"{self._path}:{self._line + lines_on}: This is not valid JSON: {cause}.",
            'The file must be one whole array of objects, such as [{"text": "..."}].',
        )

    def _element(self) -> str:
        while True:
            try:
                end = self._decoder.raw_decode(self._held, self._position)[1]
            except json.JSONDecodeError as error:  # Perhaps only the rest is still to be read.
                lines_on = self._held.count("\n", self._position, error.pos)
                is_cut = "Unterminated" in error.msg or len(self._held) - error.pos < 16
                if is_cut and len(self._held) - self._position > MAX_CHARACTERS:
                    raise too_long(self._path, self._line, "record") from error
                if not (is_cut and self._read_more()):
                    raise self._invalid(error.msg.removesuffix(" at"), lines_on) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid(error) from error
            else:
                if end - self._position > MAX_CHARACTERS:
                    raise too_long(self._path, self._line, "record")
                return self._take(end)

    def __iter__(self) -> Iterator[Row]:
        number = 0
        while (following := self._peek()) != "]":
            if number:
                if following != ",":
                    raise self._invalid('Expecting "," or "]"')
                self._take(self._position + 1)
                self._peek()
            number += 1
            place = f"{self._path}:{self._line} (record {number})"
            element = self._element()
            yield Row(place, element, len(element))
        self._take(self._position + 1)
        if self._peek():
            raise self._invalid("More follows the array")


def read_json(stream: TextIO, path: Path) -> Iterator[Row]:
    line = 1
    while (first := stream.read(1)).isspace():
        line += first == "\n"
    if first == "[":
        return iter(JsonArray(stream, path, line))
    return read_json_lines(stream, path, line, first)


def column_name(name: str, extra_fields: Collection[str]) -> str:
    """Spreadsheets' headers often have capitals."""
    return name.lower() if name not in extra_fields and name.lower() in FIELDS else name


def read_csv(
    stream: TextIO, path: Path, delimiter: str, extra_fields: Collection[str]
) -> Iterator[Row]:
    fix = (
        f"The first line must name the columns, {'tabs' if delimiter.isspace() else 'commas'} must "
        'separate the cells, and a cell with those or with quotes must be quoted, with "" for ".'
    )
    csv.field_size_limit(MAX_CHARACTERS)
    reader = csv.reader(checked_lines(stream, path), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}:{line}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = [column_name(name.strip(), extra_fields) for name in cells]
                if len(set(filter(None, header))) < len(list(filter(None, header))):
                    raise BadInput(f"{place}: Two columns have one name: {brief(header)}.", fix)
            elif len(cells) != len(header):
                raise BadInput(
                    f"{place}: The row has {len(cells)} cells, but the header has {len(header)}: "
                    f"{brief(header)}.",
                    fix,
                )
            else:
                record = dict(zip(header, cells, strict=True))
                yield Row(place, record, sum(map(len, cells)), is_csv=True)
    except csv.Error as error:
        raise BadInput(f"{path}:{line}: This is not valid CSV: {error}.", fix) from error


class CountedFile(io.FileIO):
    """Reports the bytes that are read from it."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self._advance(size)
        return size


def decompressed(raw: Any, compression: str) -> Any:
    if compression == ".zst":
        runtime.require("pyarrow")
        import pyarrow

        return pyarrow.CompressedInputStream(raw, "zstd")
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers[compression](raw) if compression else raw


def read_file(
    path: Path, extra_fields: Collection[str], piece_characters: int, advance: Callable[[int], None]
) -> Iterator[Row | Text | Piece]:
    """`extra_fields` are read beside `FIELDS`. `advance` gets the numbers of bytes read."""
    kind, compression = format_of(path)
    try:
        with io.BufferedReader(CountedFile(path, advance), 1 << 16) as raw:
            source = decompressed(raw, compression)
            if kind in ("parquet", "arrow"):
                runtime.require("pyarrow")
                from tables import read_table

                yield from read_table(source, path, extra_fields, MAX_CHARACTERS)
                return
            is_csv = kind in ("csv", "tsv")
            stream = io.TextIOWrapper(
                source, "utf-8-sig", errors="surrogateescape", newline="" if is_csv else None
            )
            if is_csv:
                yield from read_csv(stream, path, "," if kind == "csv" else "\t", extra_fields)
            elif kind == "json":
                yield from read_json(stream, path)
            elif kind == "jsonl":
                yield from read_json_lines(stream, path)
            else:
                yield from read_text(stream, path, piece_characters)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".\n")
        raise BadInput(
            f"Cannot read {path}: {cause}.",
            "Check that the file is whole, and compressed as its name says." if compression else "",
        ) from error

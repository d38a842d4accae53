"""A worker's job: from a batch of records, or of a long text's pieces, to blocks of tokens."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from encoder import Encoded, Encoder
from errors import brief
from preview import preview
from readers import Piece
from records import (
    Chat,
    Document,
    Pair,
    Row,
    Text,
    fields_of,
    located,
    missing_field,
    parse_field,
    parse_record,
)

BATCH_CHARACTERS = 1 << 18
BATCH_RECORDS = 2048

Batch = list[Row | Text | Piece]


@dataclass
class Block:
    """What a batch adds to one token file."""

    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    mask: bytearray | None = None
    lengths: list[int] = field(default_factory=list)  # Of its examples. Pieces have none.
    example: str = ""  # The first that has a mask.
    end_of_turn_ids: set[int] = field(default_factory=set)

    def add(self, example: Encoded) -> None:
        if example.mask is not None and self.mask is None:
            self.mask = bytearray(b"\1" * len(self.tokens))
            self.example = preview(example.segments)
        if self.mask is not None:
            self.mask += example.mask or b"\1" * len(example.ids)
        self.tokens.fromlist(example.ids)
        self.lengths.append(len(example.ids))
        self.end_of_turn_ids |= example.end_of_turn_ids


@dataclass
class Survey:
    """What has been seen, for the checks that concern all records together."""

    first_pair: str = ""  # Its place.
    first_other: str = ""
    has_chats: bool = False
    lowest_hash: int = 1 << 64
    highest_hash: int = -1

    def merge(self, later: "Survey") -> None:
        self.first_pair = self.first_pair or later.first_pair
        self.first_other = self.first_other or later.first_other
        self.has_chats |= later.has_chats
        self.lowest_hash = min(self.lowest_hash, later.lowest_hash)
        self.highest_hash = max(self.highest_hash, later.highest_hash)


@dataclass
class Tokenized:
    training: Block = field(default_factory=Block)
    validation: Block = field(default_factory=Block)
    survey: Survey = field(default_factory=Survey)
    ends_text: bool = False  # Whether it has the last piece of a long text.


def batches(items: Iterable[Row | Text | Piece]) -> Iterator[Batch]:
    """A batch has only whole documents, or only pieces of one text."""
    batch: Batch = []
    characters = 0
    for item in items:
        if batch and isinstance(item, Piece) and not item.before:
            yield batch
            batch, characters = [], 0
        batch.append(item)
        characters += item.size if isinstance(item, Row) else len(item.text)
        ends_text = isinstance(item, Piece) and item.is_last
        if ends_text or characters >= BATCH_CHARACTERS or len(batch) >= BATCH_RECORDS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class BatchTokenizer:
    encoder: Encoder
    field: str
    held_out_below: int  # A record whose 64-bit hash is lower goes to validation.

    def _block_for(self, content: Document | str, result: Tokenized) -> Block:
        if not self.held_out_below:
            return result.training
        hashed = int.from_bytes(hashlib.sha256(ascii(content).encode()).digest()[:8], "big")
        survey = result.survey
        survey.lowest_hash = min(survey.lowest_hash, hashed)
        survey.highest_hash = max(survey.highest_hash, hashed)
        return result.validation if hashed < self.held_out_below else result.training

    def _parse(self, row: Row) -> Document:
        record = fields_of(row, self.field)
        if not self.field:
            return parse_record(record)
        if self.field not in record:
            raise missing_field(record, f'"{brief(self.field)}"', "Name one with --field.")
        return parse_field(record, self.field)

    def _add(self, document: Document, place: str, result: Tokenized) -> None:
        examples = self.encoder.encode(document)
        if not examples:
            return
        block, survey = self._block_for(document, result), result.survey
        for example in examples:
            block.add(example)
        if isinstance(document, Pair):
            survey.first_pair = survey.first_pair or place
            document = document.chosen
        else:
            survey.first_other = survey.first_other or place
        survey.has_chats |= isinstance(document, Chat)

    def __call__(self, batch: Batch) -> Tokenized:
        result = Tokenized()
        for item in batch:
            if isinstance(item, Row):
                with located(item):
                    self._add(self._parse(item), item.place, result)
            elif isinstance(item, Text):
                self._add(item, "a text file", result)
            else:
                self._block_for(item.text, result).tokens.fromlist(self.encoder.encode_piece(item))
                result.survey.first_other = "a text file"
                result.ends_text = item.is_last
        return result

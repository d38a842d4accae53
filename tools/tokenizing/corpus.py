"""Tokenizes files into a token file, and perhaps a second one for validation.

This process reads and writes, and the workers parse, render and tokenize. Their results are written
in the order of the input, so the output does not depend on the number of cores.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batches import BatchTokenizer, Survey, batches
from encoder import Encoder
from errors import BadInput
from options import Options
from output_paths import validation_path
from progress import Progress
from readers import Piece, read_file
from records import Row, Text
from token_writer import TokenWriter
from workers import parallel_map

PIECE_CHARACTERS = 1 << 17
HELD_OUT_PIECE_CHARACTERS = 1 << 12  # Small enough for a share of a short book.


@dataclass(frozen=True)
class Written:
    path: Path
    info: dict[str, Any]
    labelled: int


def read_files(options: Options, progress: Progress) -> Iterator[Row | Text | Piece]:
    size = HELD_OUT_PIECE_CHARACTERS if options.validation_share else PIECE_CHARACTERS
    for path in options.files:
        end = progress.done + path.stat().st_size

        def advance(count: int, end: int = end) -> None:
            progress.advance(min(count, end - progress.done))  # A table's index is read twice.

        yield from read_file(path, [options.field], size, advance)
        progress.advance(end - progress.done)


def check_records_agree(survey: Survey) -> None:
    if survey.first_pair and survey.first_other:
        raise BadInput(
            f"{survey.first_pair} is a preference pair, but {survey.first_other} is not.",
            "Tokenize pairs apart from other data.",
        )


def write_all(options: Options, job: BatchTokenizer, writers: list[TokenWriter]) -> Survey:
    survey = Survey()
    total = sum(path.stat().st_size for path in options.files)
    with (
        closing(Progress("Tokenizing", total)) as progress,
        closing(parallel_map(job, batches(read_files(options, progress)))) as results,
    ):
        for result in results:
            survey.merge(result.survey)
            check_records_agree(survey)
            for writer, block in zip(writers, (result.training, result.validation), strict=False):
                writer.add(block)
                if result.ends_text:
                    writer.end_text()
    if not any(writer.examples for writer in writers):
        raise BadInput("The inputs hold no text.")
    if options.chat_template and not survey.has_chats:
        raise BadInput("The inputs have no messages.", "Leave out --chat_template.")
    return survey


def tokenize_files(options: Options, out: Path) -> list[Written]:
    for path in options.files:
        if not path.exists():
            raise BadInput(f"There is no {path}.")
    encoder = Encoder(options.tokenizer, options.eos, options.chat_template)
    out.parent.mkdir(parents=True, exist_ok=True)
    paths = [out, validation_path(out)] if options.validation_share else [out]
    threshold = math.ceil(options.validation_share * 2**64)
    for _ in range(2):
        with ExitStack() as stack:
            writers = [stack.enter_context(closing(TokenWriter(path, encoder))) for path in paths]
            job = BatchTokenizer(encoder, options.field, threshold)
            survey = write_all(options, job, writers)
            if all(writer.examples for writer in writers):
                has_pairs = bool(survey.first_pair)
                infos = [writer.finish(has_pairs, options.chat_template) for writer in writers]
                for writer in reversed(writers):
                    writer.publish()
                return list(map(Written, paths, infos, (writer.labelled for writer in writers)))
        if survey.lowest_hash == survey.highest_hash or not all(map(Path.is_file, options.files)):
            break
        # With few records, chance may leave a side empty. It then gets the record nearest to it.
        threshold = min(max(threshold, survey.lowest_hash + 1), survey.highest_hash)
    raise BadInput(
        "The inputs have too few different records for both training and validation.",
        "Add records, or leave out --validation_share.",
    )

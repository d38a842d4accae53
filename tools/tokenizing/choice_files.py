"""Writes multiple-choice questions as a token file with one example for each choice.

The examples are lm-evaluation-harness's log-likelihood requests, with the continuation labelled.
NAME.questions.json has each question's right choice, and its choices' lengths in characters, by
which acc_norm divides.
"""

import json
import os
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path

from batches import Block
from chat import Segment
from encoder import Encoded, Encoder
from errors import BadInput
from formats import format_of
from options import ChoiceOptions
from output_paths import questions_path
from progress import Progress
from questions import QUESTION_FIELDS, Question, parse_question
from readers import BLOCK_CHARACTERS, read_file
from records import Row, fields_of, located
from token_writer import TokenWriter

DELIMITER = " "  # Between the context and a choice.


def examples_of(question: Question, encoder: Encoder, max_length: int) -> list[Encoded]:
    context = question.context.rstrip()  # Trailing white space belongs to the continuation.
    gap = question.context[len(context) :] + DELIMITER
    context_ids = encoder.encode_prompt(context) if context else []
    examples = []
    for number, choice in enumerate(question.choices, 1):
        if context_ids:
            # The context keeps its own tokens, even if one token of the whole text spans the gap.
            targets = encoder.encode_prompt(context + gap + choice)[len(context_ids) :]
        else:
            targets = encoder.encode_bare(gap + choice)
        which = f"Choice {number} of {len(question.choices)}"
        if not targets:
            raise BadInput(f"{which} adds no token to the question.", "Take the question out.")
        if 0 < max_length < len(targets):
            raise BadInput(
                f"{which} has {len(targets)} tokens, but the sequence length is {max_length}.",
                "Use a longer sequence, or take the question out.",
            )
        ids = (context_ids or [encoder.bos_or_eos]) + targets
        if max_length:
            ids = ids[-(max_length + 1) :]  # The last token is only a target, and no input.
        mask = bytearray(len(ids) - len(targets)) + b"\1" * len(targets)
        examples.append(Encoded(ids, mask, [Segment(context, False), Segment(gap + choice, True)]))
    return examples


def read_rows(files: list[Path]) -> Generator[Row, None, None]:
    total = sum(path.stat().st_size for path in files)
    with closing(Progress("Tokenizing questions", total)) as progress:

        def advance(count: int) -> None:
            progress.advance(min(count, total - progress.done))  # A table's index is read twice.

        for path in files:
            for row in read_file(path, QUESTION_FIELDS, BLOCK_CHARACTERS, advance):
                assert isinstance(row, Row)
                yield row


def tokenize_questions(options: ChoiceOptions, out: Path) -> None:
    for path in options.files:
        if format_of(path).kind == "text":
            raise BadInput(
                f"{path} is named as plain text, which holds no questions.",
                "Use records, in a file whose name ends as .jsonl, .parquet or .csv do.",
            )
    encoder = Encoder(options.tokenizer)
    out.parent.mkdir(parents=True, exist_ok=True)
    gold: list[int] = []
    lengths: list[list[int]] = []
    with closing(TokenWriter(out, encoder)) as writer, closing(read_rows(options.files)) as rows:
        for row in islice(rows, options.max_questions or None):
            block = Block()
            with located(row):
                question = parse_question(fields_of(row, ""))
                for example in examples_of(question, encoder, options.max_length):
                    block.add(example)
            writer.add(block)
            gold.append(question.gold)
            lengths.append(list(map(len, question.choices)))
        if not gold:
            raise BadInput(f"There is no question in {', '.join(map(str, options.files))}.")
        writer.finish(has_pairs=False, chat_template="")
        with questions_path(out).open("w", encoding="utf-8") as file:
            print(json.dumps({"gold": gold, "lengths": lengths}), file=file, flush=True)
            os.fsync(file.fileno())
        writer.publish()

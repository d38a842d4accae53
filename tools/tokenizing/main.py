"""Turns text into a file of tokens for the trainer.

A text file is one document. A .jsonl file has one on each line: {"text": "..."}, or
{"messages": [{"role": "user", "content": "..."}, ...]}. Messages go through the model's
chat template, and only the assistant's turns are labelled. Each document ends with EOS.
Files are UTF-8, and may be gzipped.
"""

import argparse
import glob
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from documents import BadInput, Document, Text, is_json, read_documents
from encoder import Encoder
from token_writer import TokenWriter, paths_of
from tqdm import tqdm

BATCH_CHARACTERS = 1 << 21
BATCH_DOCUMENTS = 1024


def path_of(text: str) -> Path:
    return Path(text).expanduser()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tokenize", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="+", metavar="FILE", help="files, or glob patterns")
    parser.add_argument(
        "--tokenizer", type=path_of, required=True, help="a model's folder, or a tokenizer.json"
    )
    parser.add_argument(
        "--out", type=path_of, required=True, help="the file to write, such as train.npy"
    )
    parser.add_argument(
        "--field", help='the field of each line to take, if not "text" or "messages"'
    )
    parser.add_argument("--eos", help="the token that ends a document, if not the tokenizer's own")
    parser.add_argument(
        "--chat_template", type=path_of, help="a Jinja file, in place of the tokenizer's template"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    return parser.parse_intermixed_args()


def find_inputs(patterns: list[str]) -> list[Path]:
    paths: list[Path] = []
    for pattern in map(path_of, patterns):
        found = (
            [pattern]
            if pattern.exists()
            else sorted(map(Path, glob.glob(str(pattern), recursive=True)))
        )
        if not found:
            raise BadInput(f'No file matches "{pattern}".')
        if pattern.is_dir():
            raise BadInput(f'{pattern} is a folder. Write a pattern such as "{pattern}/*.txt".')
        paths += [path for path in found if not path.is_dir()]
    return paths


def check_out(out: Path, inputs: list[Path], overwrite: bool) -> None:
    if out.suffix not in (".npy", ".bin") or out.name.endswith((".mask.npy", ".starts.npy")):
        raise BadInput(
            f"--out is {out}, but must end with .npy or .bin, and not as a mask or starts do."
        )
    twin = out.with_suffix(".bin" if out.suffix == ".npy" else ".npy")
    if twin.exists():
        raise BadInput(f"{twin} would share its mask and starts with {out}. Choose another name.")
    for path in filter(Path.exists, paths_of(out)):
        if any(map(path.samefile, inputs)):
            raise BadInput(f"{path} is an input too.")
        if not overwrite:
            raise BadInput(f"{path} exists. To replace it, give --overwrite.")


def batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    characters = 0
    for document in documents:
        batch.append(document)
        characters += len(document.text if isinstance(document, Text) else str(document.messages))
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_DOCUMENTS:
            yield batch
            batch, characters = [], 0
    yield batch


def tokenize(arguments: argparse.Namespace) -> str:
    inputs = find_inputs(arguments.inputs)
    check_out(arguments.out, inputs, arguments.overwrite)
    if arguments.field and not any(map(is_json, inputs)):
        raise BadInput("--field is for JSON Lines, but no input's name ends with .jsonl.")
    try:
        template = arguments.chat_template and arguments.chat_template.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot read --chat_template: {error}") from error
    encoder = Encoder(arguments.tokenizer, arguments.eos, template)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    total = sum(path.stat().st_size for path in inputs)
    interval = 0.1 if sys.stderr.isatty() else 10
    with (
        closing(TokenWriter(arguments.out, encoder.largest_id)) as writer,
        tqdm(total=total, unit="B", unit_scale=True, mininterval=interval) as progress,
    ):
        for batch in batches(
            document
            for path in inputs
            for document in read_documents(path, arguments.field, progress.update)
        ):
            for piece in encoder.encode(batch):
                writer.add(piece)
            progress.set_postfix_str(f"{writer.tokens:,} tokens", refresh=False)
        if writer.documents == 0:
            raise BadInput("The inputs hold no text.")
        if template and not writer.has_mask:
            raise BadInput("--chat_template is for messages, but the inputs have none.")
        writer.commit()
    labelled = f", {writer.labelled:,} of them labelled," if writer.has_mask else ""
    return (
        f"Wrote {writer.tokens:,} tokens{labelled} to {arguments.out}. "
        f"Documents: {writer.documents:,}, the longest of {writer.longest:,} tokens."
    )


def printable(message: str) -> str:
    """Escapes the control characters that a file's name or content may have brought in."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that partial files are deleted.
    try:
        print(printable(tokenize(arguments)))
    except BadInput as error:
        print(printable(str(error)), file=sys.stderr)
        return 2
    except OSError as error:
        print(printable(f"Cannot write {arguments.out}: {error.strerror}."), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

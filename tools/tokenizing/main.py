"""Turns text, chats or preference pairs into a file of tokens for the trainer.

A file's name gives its format: .jsonl, .ndjson, .json, .parquet, .arrow, .feather, .csv or .tsv,
perhaps followed by .gz, .bz2, .xz or .zst. Any other file is one document of UTF-8 text.

A record has "text"; "messages" (OpenAI); "conversations" (ShareGPT); "instruction" and "output"
(Alpaca); "prompt" and "completion"; or "chosen" and "rejected". Messages go through the model's
chat template, and only what the assistant says is labelled.
"""

import argparse
import glob
import sys
from pathlib import Path
from typing import Any

import runtime
from errors import BadInput, printable
from formats import format_of
from options import Options
from output_paths import paths_of, validation_path


def path_of(text: str) -> Path:
    return Path(text).expanduser()


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tokenize", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="+", metavar="FILE", help="files, or glob patterns")
    parser.add_argument(
        "--tokenizer", required=True, help="a model's folder, a tokenizer.json, or an id of the Hub"
    )
    parser.add_argument(
        "--out", type=path_of, required=True, help="the file to write, such as train.npy"
    )
    parser.add_argument(
        "--field", default="", help="the one field of each record that holds its text or messages"
    )
    parser.add_argument(
        "--eos", default="", help="the token that ends a document, if not the tokenizer's own"
    )
    parser.add_argument(
        "--chat_template", type=path_of, help="a Jinja file, in place of the tokenizer's template"
    )
    parser.add_argument(
        "--validation_share",
        type=float,
        default=0,
        help="the share of the records, such as 0.05, to write to NAME.validation.npy instead",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    return parser.parse_intermixed_args(words)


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


def find_tokenizer(name: str) -> Path:
    """A local path wins over an id of the Hub."""
    path = path_of(name)
    if path.exists():
        return path
    if name.startswith((".", "/", "~")) or ("/" in name and path.parent.is_dir()):
        raise BadInput(f"There is no {path}.")
    import hub

    return hub.download(name, "", weights=False)


def read_template(path: Path | None) -> str:
    try:
        template = path.read_text("utf-8-sig") if path else ""
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot read --chat_template: {error}") from error
    if path and not template.strip():
        raise BadInput(f"--chat_template is {path}, which is empty.")
    return template


def summary(path: Path, info: dict[str, Any], labelled: int) -> str:
    share = "" if info["kind"] == "text" else f", {labelled:,} of them labelled,"
    count = f"Documents: {info['examples']:,}"
    if info["kind"] == "pairs":
        count = f"Pairs: {info['examples'] // 2:,}"
    return (
        f"Wrote {info['tokens']:,} tokens{share} to {path}. "
        f"{count}, the longest of {info['longest']:,} tokens."
    )


def tokenize(arguments: argparse.Namespace) -> list[str]:
    """The lines to print."""
    inputs = find_inputs(arguments.inputs)
    check_out(arguments.out, inputs, arguments.overwrite)
    if arguments.validation_share:
        check_out(validation_path(arguments.out), inputs, arguments.overwrite)
    if arguments.field and all(format_of(path).kind == "text" for path in inputs):
        raise BadInput("--field is for records, but no input's name ends as .jsonl or .csv do.")
    template = read_template(arguments.chat_template)
    runtime.require_tokenizing()
    options = Options(
        files=inputs,
        tokenizer=find_tokenizer(arguments.tokenizer),
        field=arguments.field,
        eos=arguments.eos,
        chat_template=template,
        validation_share=arguments.validation_share,
    )
    from corpus import tokenize_files

    written = tokenize_files(options, arguments.out)
    lines = [summary(file.path, file.info, file.labelled) for file in written]
    if example := written[0].info.get("example"):
        lines.append(f"The first example, with its labels «marked»: {example}")
    return lines


def main(words: list[str] | None = None) -> int:
    arguments = parse_arguments(words)
    try:
        print(*map(printable, tokenize(arguments)), sep="\n")
    except BadInput as error:
        print(printable(str(error)), file=sys.stderr)
        return 2
    except OSError as error:
        cause = error.strerror or error
        print(printable(f"Cannot write {arguments.out}: {cause}."), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    runtime.set_up()
    sys.exit(main())

"""The names of the files that belong to a token file."""

from pathlib import Path
from typing import NamedTuple


class OutputPaths(NamedTuple):
    tokens: Path
    starts: Path
    mask: Path
    info: Path


def paths_of(tokens: Path) -> OutputPaths:
    return OutputPaths(tokens, *map(tokens.with_suffix, (".starts.npy", ".mask.npy", ".info.json")))


def validation_path(tokens: Path) -> Path:
    return tokens.with_suffix(".validation" + tokens.suffix)


def questions_path(tokens: Path) -> Path:
    return tokens.with_suffix(".questions.json")

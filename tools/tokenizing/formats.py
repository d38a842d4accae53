"""A file's format and compression, which its name alone decides."""

from pathlib import Path
from typing import NamedTuple

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
KINDS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
}


class Format(NamedTuple):
    kind: str  # A value of KINDS, or "text".
    compression: str  # One of COMPRESSIONS, or "".


def format_of(path: Path) -> Format:
    name = Path(path.name.lower())
    if name.suffix in COMPRESSIONS:
        return Format(KINDS.get(Path(name.stem).suffix, "text"), name.suffix)
    return Format(KINDS.get(name.suffix, "text"), "")

"""Writes the weights in an OpenFold .pt or .ckpt file as safetensors, for the trainer's init.from.

Of a training checkpoint it takes the moving average, as OpenFold's inference does. It runs no code
from the file.
"""

import argparse
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file


class BadInput(Exception):
    pass


class Ignored:
    """Stands in for any object but tensors and plain data, such as a training run's config."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load(source: Path) -> Any:
    others = []
    if zipfile.is_zipfile(source):
        others = torch.serialization.get_unsafe_globals_in_checkpoint(source)
    with torch.serialization.safe_globals([(Ignored, name) for name in others]):
        return torch.load(source, map_location="cpu", weights_only=True)


def find_weights(stored: Any) -> dict[str, torch.Tensor]:
    for key in ("ema", "params", "state_dict", "module"):
        if isinstance(stored, dict) and isinstance(stored.get(key), dict):
            stored = stored[key]
    if not isinstance(stored, dict) or not any("msa_att_row." in str(name) for name in stored):
        raise BadInput("it has no weights of an Evoformer.")
    # safetensors takes no strides and no shared memory.
    return {
        name: value.detach().clone(memory_format=torch.contiguous_format)
        for name, value in stored.items()
        if isinstance(value, torch.Tensor)
    }


def convert(source: Path, target: Path) -> int:
    if target.exists():
        raise BadInput(f"{target} exists, and is not replaced.")
    try:
        stored = load(source)
    except OSError:
        raise
    except Exception as error:  # Unpickling raises nothing more exact.
        raise BadInput("it is no file of PyTorch's that can be read safely.") from error
    weights = find_weights(stored)
    partial = target.with_name(target.name + ".partial")
    partial.touch()
    try:
        save_file(weights, partial, metadata={"format": "pt"})
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
    return len(weights)


def main() -> None:
    parser = argparse.ArgumentParser(prog="convert_openfold", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    try:
        print(f"Wrote {convert(arguments.source, arguments.target)} tensors to {arguments.target}.")
    except (BadInput, OSError) as error:
        print(f"Cannot convert {arguments.source}: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()

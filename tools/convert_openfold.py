"""Writes the weights in an OpenFold .pt or .ckpt file as safetensors, for the trainer's init.from.

Of a training checkpoint it takes the moving average, as OpenFold's inference does. It runs no code
from the file.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file


class BadInput(Exception):
    pass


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
        stored = torch.load(source, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # Unpickling raises nothing more exact.
        raise BadInput("it is no file of PyTorch's, or holds more than plain data.") from error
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

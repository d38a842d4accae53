"""Converts OpenFold's .pt or .ckpt file, or DeepMind's .npz file, for the trainer.

A target that ends with .safetensors is for init.from. Any other is a folder for model.pretrained.
Of a training checkpoint it takes the moving average, as OpenFold's inference does. It runs no code
from the file.
"""

import argparse
import json
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from deepmind_weights import to_openfold
from openfold_config import config_of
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
    is_npz = source.suffix.lower() == ".npz"
    try:
        stored = dict(np.load(source)) if is_npz else load(source)
    except OSError:
        raise
    except Exception as error:  # Unpickling raises nothing more exact.
        library = "NumPy" if is_npz else "PyTorch"
        raise BadInput(f"it is no file of {library}'s that can be read safely.") from error
    if is_npz:
        stored = {name: torch.from_numpy(array) for name, array in to_openfold(stored).items()}
    weights = find_weights(stored)
    with tempfile.TemporaryDirectory(".partial", target.name, target.parent) as partial:
        folder = Path(partial, "model")
        folder.mkdir()
        file = folder / "model.safetensors"
        if target.suffix != file.suffix:
            config = config_of({name: tensor.shape for name, tensor in weights.items()})
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(weights, file, metadata={"format": "pt"})
        (file if target.suffix == file.suffix else folder).rename(target)
    return len(weights)


def main() -> None:
    parser = argparse.ArgumentParser(prog="convert_openfold", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    try:
        print(f"Wrote {convert(arguments.source, arguments.target)} tensors to {arguments.target}.")
    except (BadInput, OSError, ValueError) as error:
        print(f"Cannot convert {arguments.source}: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()

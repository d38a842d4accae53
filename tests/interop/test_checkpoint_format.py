"""A reader that knows only docs/checkpoint_format.md."""

import json
from pathlib import Path

import numpy as np
from programs import train
from safetensors.numpy import load_file
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

RUN = """model { llama { dim: 12 layers: 1 heads: 2 ffn_dim: 5 } }
    parallelism { tensor { degree: 2 } } steps: 2"""
DTYPES = {"F32": "<f4", "I64": "<i8"}


def read_checkpoint(folder):
    text = (folder / "manifest.json").read_bytes()
    body = text[: text.rindex(b',"crc32c"')]
    assert text == body + b',"crc32c":"%08x"}\n' % crc32c(body)
    manifest = json.loads(text)
    files = {
        path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"
    }
    assert manifest["files"] == {
        name: {"bytes": len(data), "crc32c": crc32c(data)} for name, data in files.items()
    }
    tensors = {}
    for name, tensor in manifest["tensors"].items():
        whole = tensors[name] = np.zeros(tensor["shape"], DTYPES[tensor["dtype"]])
        for piece in tensor["pieces"]:
            begin, end = piece["elements"]
            box = whole[*[slice(*ends) for ends in piece["box"]], ...]
            box.flat[begin:end] = np.frombuffer(
                files[piece["file"]], whole.dtype, end - begin, piece["offset"]
            )
    return tensors


def test_the_pieces_make_up_what_safetensors_reads_from_a_full_checkpoint():
    train("sharded", RUN, ranks=6)
    train("full", RUN, "parallelism { fsdp { state_dict_type: 'full' } }", ranks=6)
    wanted = load_file("full/checkpoints/ep0-ba2/state.safetensors")
    for out in ("sharded", "full"):
        np.testing.assert_equal(read_checkpoint(Path(out, "checkpoints/ep0-ba2")), wanted)
    stored = [
        values
        for path in Path("sharded").rglob("*.safetensors")
        for values in load_file(path).values()
    ]
    assert sum(values.size for values in stored) == sum(values.size for values in wanted.values())

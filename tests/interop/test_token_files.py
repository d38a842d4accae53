"""Token files as other programs write them."""

import struct
from pathlib import Path

import numpy as np
import pytest
from programs import losses, train

VOCABULARY = 40_001  # Beyond int16.
TOKENS = np.random.default_rng(1).integers(VOCABULARY, size=400)
RUN = f"""model {{ llama {{ vocab_size: {VOCABULARY} dim: 4 layers: 1 heads: 1 }} }}
    data {{ sequence_length: 33 global_batch_size: 4 }} steps: 3"""


def save_numpy(name, array, version=None):
    with open(name, "wb") as file:
        np.lib.format.write_array(file, array, version)


def save_llm_c(name, magic, version, dtype):
    header = np.array([magic, version, len(TOKENS)] + [0] * 253, "<i4")
    Path(name).write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())


def save_megatron(name, code, dtype):
    TOKENS.astype(dtype).tofile(name)
    lengths = np.array([150, 1, 249], "<i4")
    offsets = np.array([0, 150, 151], "<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    Path(name).with_suffix(".idx").write_bytes(
        header + lengths.tobytes() + offsets.tobytes() + np.arange(4, dtype="<i8").tobytes()
    )


FORMATS = {
    "olmo 16.npy": lambda name: TOKENS.astype("<u2").tofile(name),
    "olmo 32.npy": lambda name: TOKENS.astype("<u4").tofile(name),
    "nanogpt.bin": lambda name: TOKENS.astype("<u2").tofile(name),
    "numpy 16.npy": lambda name: save_numpy(name, TOKENS.astype("<u2")),
    "numpy big-endian.npy": lambda name: save_numpy(name, TOKENS.astype(">i4"), (2, 0)),
    "numpy rows.bin": lambda name: save_numpy(name, TOKENS.reshape(8, -1), (3, 0)),
    "llm.c gpt2.bin": lambda name: save_llm_c(name, 20240520, 1, "<u2"),
    "llm.c llama3.npy": lambda name: save_llm_c(name, 20240801, 7, "<u4"),
    "mégatron 16.bin": lambda name: save_megatron(name, 8, "<u2"),
    "mégatron 32.bin": lambda name: save_megatron(name, 4, "<i4"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_losses(name):
    np.save("plain.npy", TOKENS)
    FORMATS[name](name)
    assert losses(RUN, f"data {{ files: '{name}' }}") == losses(RUN, "data { files: 'plain.npy' }")


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_refused_when_cut_short(name):
    FORMATS[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:-1])
    assert name in train("out", RUN, f"data {{ files: '{name}' }}", status=2)


@pytest.mark.parametrize("dtype, stated", [("<u4", "UINT16"), ("<u2", "UINT32"), ("<u2", "UINT8")])
def test_a_wrong_width_is_an_error(dtype, stated):
    TOKENS.astype(dtype).tofile("tokens.bin")
    assert (
        stated
        in train(
            "out", RUN, f"data {{ files: 'tokens.bin' token_dtype: {stated} }}", status=2
        ).upper()
    )


def test_each_source_has_its_own_weight_and_width():
    TOKENS.astype("<u4").tofile("first.bin")
    np.save("second.npy", TOKENS[::-1])

    def mixed(weight, dtype="UINT32"):
        return f"""data {{ shuffle: false
            sources {{ files: 'first.bin' weight: {weight} token_dtype: {dtype} }}
            sources {{ files: 'second.npy' weight: 1 }} }}"""

    alone = losses(RUN, "data { shuffle: false files: 'first.bin' }")
    assert losses(RUN, mixed(1000)) == alone
    assert losses(RUN, mixed(1)) != alone
    assert "UINT16" in train("out", RUN, mixed(1, "UINT16"), status=2).upper()


def test_an_example_too_long_to_pack_is_cut_only_on_request():
    save_megatron("long.bin", 8, "<u2")
    packed = "data { files: 'long.bin' pack: true }"
    assert "data.truncate" in train("out", RUN, packed, status=2)
    assert "2 examples truncated" in train("out", RUN, packed, "data { truncate: true }")


def test_what_only_looks_like_tokens_is_refused():
    np.random.default_rng(1).integers(50_257, size=9000).astype("<u2").tofile("gpt2.bin")
    np.save("mask.npy", np.ones(9000, bool))
    Path("log.bin").write_bytes(b"\x1b[1mStep\x1b[0m and a good deal of plain text. " * 200)
    for data, vocabulary, message in [
        ("'gpt2.bin' token_dtype: UINT8", 256, "It looks like UINT16"),
        ("'gpt2.bin'", 256, "vocab_size is 256. Raise that"),
        ("'mask.npy'", 256, "holds booleans"),
        ("'log.bin'", 50_257, "is text"),
    ]:
        config = f"data {{ files: {data} }} model {{ llama {{ vocab_size: {vocabulary} }} }}"
        assert message in train("out", config, status=2)

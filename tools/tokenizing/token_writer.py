"""Writes NAME.npy with its starts, its info and perhaps its mask. They appear when complete."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from batches import Block
from encoder import Encoder
from output_paths import paths_of

BLOCK = 1 << 20


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial-{os.getpid()}")


class GrowingArray:
    """A flat .npy file. NumPy pads its header so that the length can be filled in afterwards."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.path = path
        self.size = 0
        self._dtype = dtype
        self._partial = partial_path(path)
        self._file = self._partial.open("wb")
        self._write_header()

    def _write_header(self) -> None:
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.size,)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def append(self, values: Any) -> None:
        self._file.write(np.asarray(values).astype(self._dtype).tobytes())
        self.size += len(values)

    def finish(self) -> None:
        self._file.seek(0)
        self._write_header()
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self) -> None:
        self._partial.replace(self.path)

    def close(self) -> None:
        self._partial.unlink(missing_ok=True)
        self._file.raw.close()  # Without the flush, which would fail again on a full disk.


class TokenWriter:
    def __init__(self, path: Path, encoder: Encoder) -> None:
        self._paths = paths_of(path)
        self._opening, self._eos = encoder.opening, encoder.eos
        self._tokens = GrowingArray(path, "<u2" if encoder.largest_id < 1 << 16 else "<u4")
        self._starts = GrowingArray(self._paths.starts, "<i8")
        self._starts.append([0])
        self._mask: GrowingArray | None = None
        self._start = 0  # Of the long text that is being written. Else the number of tokens.
        self._last_token = -1
        self._longest = 0
        self._longest_pair = 0
        self._example = ""
        self._end_of_turn_ids: set[int] = set()
        self.labelled = 0

    @property
    def examples(self) -> int:
        return self._starts.size - 1

    def _append(self, tokens: Any, mask: bytearray | None = None) -> None:
        if mask is not None and self._mask is None:
            self._mask = GrowingArray(self._paths.mask, "|b1")
            for done in range(0, self._tokens.size, BLOCK):
                self._mask.append(np.ones(min(BLOCK, self._tokens.size - done), bool))
        if self._mask is not None:
            self._mask.append(np.ones(len(tokens), bool) if mask is None else mask)
        self.labelled += len(tokens) if mask is None else mask.count(1)
        self._tokens.append(tokens)

    def _end_examples(self, lengths: list[int]) -> None:
        self._starts.append(self._start + np.cumsum(lengths))
        self._start = self._tokens.size
        self._longest = max(self._longest, max(lengths))
        if len(lengths) % 2 == 0:
            pairs = np.reshape(lengths, (-1, 2)).sum(axis=1)
            self._longest_pair = max(self._longest_pair, int(pairs.max()))

    def add(self, block: Block) -> None:
        if block.lengths:
            self._append(block.tokens, block.mask)
            self._end_examples(block.lengths)
            self._example = self._example or block.example
            self._end_of_turn_ids |= block.end_of_turn_ids
        elif block.tokens:  # They are pieces of a long text.
            is_first = self._start == self._tokens.size
            if is_first and list(block.tokens[: len(self._opening)]) != self._opening:
                self._append(self._opening)
            self._append(block.tokens)
            self._last_token = block.tokens[-1]

    def end_text(self) -> None:
        """Makes one document of the pieces that were added, if any were."""
        if self._start < self._tokens.size:
            if self._last_token != self._eos:
                self._append([self._eos])
            self._end_examples([self._tokens.size - self._start])

    def _arrays(self) -> list[GrowingArray]:
        return [array for array in (self._mask, self._starts, self._tokens) if array is not None]

    def finish(self, has_pairs: bool, chat_template: str) -> dict[str, Any]:
        """Completes the partial files, and gives the content of NAME.info.json."""
        info = {
            "kind": "pairs" if has_pairs else "text" if self._mask is None else "chats",
            "tokens": self._tokens.size,
            "examples": self.examples,
            "longest": self._longest_pair if has_pairs else self._longest,
            "end_of_turn_ids": sorted(self._end_of_turn_ids),
        }
        if chat_template:
            info["chat_template"] = chat_template
        if self._example:
            info["example"] = self._example
        with partial_path(self._paths.info).open("w", encoding="utf-8") as file:
            print(json.dumps(info, indent=2, ensure_ascii=False), file=file, flush=True)
            os.fsync(file.fileno())
        for array in self._arrays():
            array.finish()
        return info

    def publish(self) -> None:
        # The old tokens go first and the new ones come last, so that none ever has another's mask.
        for path in self._paths:
            path.unlink(missing_ok=True)
        partial_path(self._paths.info).replace(self._paths.info)
        for array in self._arrays():
            array.publish()

    def close(self) -> None:
        partial_path(self._paths.info).unlink(missing_ok=True)
        for array in self._arrays():
            array.close()

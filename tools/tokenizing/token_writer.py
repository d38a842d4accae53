"""Writes NAME.npy, with NAME.starts.npy and perhaps NAME.mask.npy. They appear when complete."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from encoder import Encoded

BLOCK = 1 << 20


class GrowingArray:
    """A flat .npy file. NumPy pads its header so that the length can be filled in afterwards."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.path = path
        self.size = 0
        self._dtype = dtype
        self._partial = path.with_name(f".{path.name}.partial-{os.getpid()}")
        self._file = self._partial.open("wb")
        self._write_header()

    def _write_header(self) -> None:
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.size,)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def append(self, values: Sequence[Any]) -> None:
        # NumPy refuses an integer that the dtype cannot hold.
        self._file.write(np.array(values, self._dtype).tobytes())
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


def paths_of(tokens: Path) -> tuple[Path, Path, Path]:
    return tokens, tokens.with_suffix(".starts.npy"), tokens.with_suffix(".mask.npy")


class TokenWriter:
    def __init__(self, path: Path, largest_id: int) -> None:
        self._paths = paths_of(path)
        self._tokens = GrowingArray(path, "<u2" if largest_id < 1 << 16 else "<u4")
        self._starts = GrowingArray(self._paths[1], "<i8")
        self._starts.append([0])
        self._mask: GrowingArray | None = None
        self._start = 0
        self.longest = 0
        self.labelled = 0

    @property
    def tokens(self) -> int:
        return self._tokens.size

    @property
    def documents(self) -> int:
        return self._starts.size - 1

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    def add(self, piece: Encoded) -> None:
        if piece.mask is not None and self._mask is None:
            self._mask = GrowingArray(self._paths[2], "|b1")
            for done in range(0, self.tokens, BLOCK):
                self._mask.append([True] * min(BLOCK, self.tokens - done))
        if self._mask is not None:
            self._mask.append(piece.mask or [True] * len(piece.ids))
        self.labelled += len(piece.ids) if piece.mask is None else sum(piece.mask)
        self._tokens.append(piece.ids)
        if piece.is_last:
            self._starts.append([self.tokens])
            self.longest = max(self.longest, self.tokens - self._start)
            self._start = self.tokens

    def _arrays(self) -> list[GrowingArray]:
        return [array for array in (self._mask, self._starts, self._tokens) if array is not None]

    def commit(self) -> None:
        for array in self._arrays():
            array.finish()
        # The old tokens go first and the new ones come last, so that none ever has another's mask.
        for path in self._paths:
            path.unlink(missing_ok=True)
        for array in self._arrays():
            array.publish()

    def close(self) -> None:
        for array in self._arrays():
            array.close()

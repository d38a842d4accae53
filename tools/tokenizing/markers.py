"""Markers: numbered strings that a chat carries through its template, and that are then removed.

They are all digits, so they survive `tojson`, `trim` and changes of case.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any


class Markers:
    def __init__(self, purpose: str) -> None:
        digits = str(int(hashlib.sha256(purpose.encode()).hexdigest(), 16)).replace("9", "")
        # With its only 9 in front, no neighbouring digits can shift a match.
        self.prefix = "9" + digits[:23]
        self.pattern = re.compile(self.prefix + r"([0-9]{8})")

    def __call__(self, number: int) -> str:
        return f"{self.prefix}{number:08}"

    def remove(self, text: str) -> tuple[str, list[tuple[int, int]]]:
        """The text without them, and each one's number and position in that text."""
        parts = self.pattern.split(text)
        found, position = [], 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            found.append((int(number), position))
        return "".join(parts[::2]), found


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string in a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return value

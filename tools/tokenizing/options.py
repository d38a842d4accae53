"""What to tokenize, and how."""

from dataclasses import dataclass
from pathlib import Path

from errors import BadInput


@dataclass(frozen=True)
class Options:
    files: list[Path]
    tokenizer: Path
    field: str = ""
    eos: str = ""
    chat_template: str = ""  # The template's text.
    validation_share: float = 0
    # A config's options apply to all of its data, so some files may have no use for them.
    allows_unused: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.validation_share < 1:
            raise BadInput(
                f"A share of {self.validation_share:g} cannot be held out.",
                "Make --validation_share a fraction between 0 and 1, such as 0.05.",
            )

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

    def __post_init__(self) -> None:
        if not 0 <= self.validation_share < 1:
            raise BadInput(
                f"A share of {self.validation_share:g} cannot be held out.",
                "Make --validation_share a fraction between 0 and 1, such as 0.05.",
            )


@dataclass(frozen=True)
class ChoiceOptions:
    """For multiple-choice questions. A limit of 0 is no limit."""

    files: list[Path]
    tokenizer: Path
    max_questions: int = 0  # The first ones of all the files together.
    max_length: int = 0  # Of the model's input. An example has one token more.

    def __post_init__(self) -> None:
        for name, limit in ("max_questions", self.max_questions), ("max_length", self.max_length):
            if limit < 0:
                raise BadInput(f"{name} is {limit}.", "Make it positive, or 0 for no limit.")

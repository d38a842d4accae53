"""The error for a user's mistake, and how users' text appears in messages."""


class BadInput(Exception):
    """What the user can mend.

    `problem` may quote the user's text. `fix` quotes none, and names options as `tokenize`'s flags,
    so that the trainer can put its config's fields in their place.
    """

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}".rstrip()

    def at(self, place: str) -> "BadInput":
        """The same error, led by a file and its line or row."""
        return BadInput(f"{place}: {self.problem}", self.fix)


def printable(message: str) -> str:
    """Escapes the control characters that a file's name or content may have brought in."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)


def brief(value: object, limit: int = 60) -> str:
    text = str(value)
    return text if len(text) <= limit else text[:limit] + "…"

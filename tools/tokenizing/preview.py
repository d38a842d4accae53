"""One line that shows an example, with its labelled text marked «like this»."""

from itertools import groupby

from chat import Segment
from errors import printable

MAX_CHARACTERS = 400
MAX_RUNS = 6


def elide(text: str, limit: int) -> str:
    """Keeps both ends, where the template's tokens are."""
    if len(text) <= limit and len(shown := printable(text)) <= limit:
        return shown
    half = limit // 2
    while len(shown := f"{printable(text[:half])}…{printable(text[-half:])}") > limit:
        half -= 1
    return shown


def preview(segments: list[Segment]) -> str:
    runs = [
        Segment("".join(segment.text for segment in group), is_labelled)
        for is_labelled, group in groupby(filter(lambda s: s.text, segments), lambda s: s[1])
    ]
    if len(runs) > MAX_RUNS:
        last = max(index for index, run in enumerate(runs) if run.is_labelled)
        if last > 3:
            runs = [*runs[:2], Segment(" … ", False), *runs[last - 1 :]]
    # The short runs leave their share of the line to the long ones.
    room, shown = MAX_CHARACTERS - 2 * len(runs), {}
    for done, index in enumerate(sorted(range(len(runs)), key=lambda i: len(runs[i].text))):
        shown[index] = elide(runs[index].text, room // (len(runs) - done))
        room -= len(shown[index])
    return "".join(f"«{shown[i]}»" if run.is_labelled else shown[i] for i, run in enumerate(runs))

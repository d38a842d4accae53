"""Tables in Markdown."""


def row(*entries: object) -> str:
    return "| " + " | ".join(map(str, entries)) + " |"


def heading(*titles: str) -> str:
    return row(*titles) + "\n" + row(*["---"] * len(titles))

"""Renders a conversation with the model's chat template, and finds the assistant's words in it."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from documents import BadInput, Chat

Span = tuple[int, int]

MARKER = "\U0010fffd"


def render(tokenizer: Any, chat: Chat, messages: list[dict[str, Any]], prompt: bool = False) -> str:
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, tools=chat.tools, add_generation_prompt=prompt, tokenize=False
            )
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise BadInput(f"{chat.place}: The chat template refuses this: {error}") from error


def span_by_prefixes(tokenizer: Any, chat: Chat, turn: int, whole: str) -> Span | None:
    """What the turn adds to the prompt that asks for it."""
    if turn == 0:
        return None
    prompt = render(tokenizer, chat, chat.messages[:turn], prompt=True)
    through = render(tokenizer, chat, chat.messages[: turn + 1]).rstrip()
    if prompt == render(tokenizer, chat, chat.messages[:turn]):
        return None  # The template may write the role's name, which is not the assistant's to say.
    return (
        (len(prompt), len(through))
        if whole.startswith(through) and through.startswith(prompt)
        else None
    )


def span_by_marker(tokenizer: Any, chat: Chat, turn: int, whole: str) -> Span:
    """What changes with the turn's content, and the special token that ends it.

    It serves the templates that write a turn differently once others follow it.
    """
    messages = list(chat.messages)
    messages[turn] = messages[turn] | {"content": MARKER}
    before, found, after = render(tokenizer, chat, messages).partition(MARKER)
    if not found:  # A call of a tool may have no content.
        before = render(tokenizer, chat, chat.messages[:turn]) if turn else ""
        through = render(tokenizer, chat, chat.messages[: turn + 1]).rstrip()
        if len(through) > len(before) and through.startswith(before) and whole.startswith(through):
            return len(before), len(through)
        raise BadInput(f"{chat.place}: The chat template does not show message {turn + 1}.")
    begin = len(os.path.commonprefix([before, whole]))
    end = len(whole) - len(os.path.commonprefix([after[::-1], whole[begin:][::-1]]))
    rest = whole[end:].lstrip()
    ends = [
        token for token in tokenizer.get_added_vocab() if token.strip() and rest.startswith(token)
    ]
    return begin, len(whole) - len(rest) + max(map(len, ends)) if ends else end


def refuse_what_is_dropped(tokenizer: Any, chat: Chat, whole: str) -> None:
    def changed(key: str, applies: Callable[[dict[str, Any]], Any], value: object) -> Chat:
        return replace(
            chat, messages=[m | {key: value} if applies(m) else m for m in chat.messages]
        )

    others = {
        "tools": replace(chat, tools=None) if chat.tools else chat,
        "tool_calls": changed("tool_calls", lambda m: m.get("tool_calls"), []),
        "system message": changed(
            "content", lambda m: m["role"] == "system" and m.get("content"), MARKER
        ),
    }
    for part, other in others.items():
        try:
            dropped = other != chat and render(tokenizer, other, other.messages) == whole
        except BadInput:  # So the template does look at it.
            continue
        if dropped:
            raise BadInput(
                f"{chat.place}: The chat template leaves out the {part}. "
                "Take that out of the data, or give another with --chat_template."
            )


def render_chat(tokenizer: Any, chat: Chat) -> tuple[str, list[Span]]:
    """The text, and the characters of each of the assistant's turns."""
    if not tokenizer.chat_template:
        raise BadInput(
            f"{chat.place}: This has messages, but the tokenizer has no chat template. "
            "Give one with --chat_template."
        )
    whole = render(tokenizer, chat, chat.messages)
    refuse_what_is_dropped(tokenizer, chat, whole)
    turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    return whole, [
        span_by_prefixes(tokenizer, chat, turn, whole)
        or span_by_marker(tokenizer, chat, turn, whole)
        for turn in turns
    ]

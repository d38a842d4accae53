"""Keeps the spelling of a control token in a message as text, so that content forges no turn.

Before a chat is rendered, `escape` replaces each such spelling with a marker. A text with markers
is then tokenized by a copy of the tokenizer that knows the control tokens under other names:
`rename` gives those names to the template's tokens, and restores the spellings.
"""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers
from errors import BadInput
from markers import Markers, map_strings
from messages import Message
from records import Chat
from template import THINK_TAGS, ChatTemplate, any_of

ESCAPES = Markers("escape")
NAMES = Markers("name")


def is_paired_tag(token: str, vocabulary: set[str]) -> bool:
    """Such as <tool_call> and </tool_call>, or [THINK] and [/THINK]."""
    partner = token[0] + (token[2:] if token[1:2] == "/" else "/" + token[1:])
    return partner in vocabulary


class ControlTokens:
    def __init__(self, tokenizer: Any, template: ChatTemplate, eos: str) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added: dict[int, Any] = tokenizer.added_tokens_decoder
        self._ids = {token.content: id for id, token in self._added.items()}
        frame = template.frame_tokens | {eos, tokenizer.eos_token, tokenizer.bos_token}
        special = {token.content for token in self._added.values() if token.special}
        self._control = {token for token in (frame | special) & set(self._ids) if token.strip()}
        sayable = {token for token in self._control if is_paired_tag(token, self._control)}
        sayable |= {*THINK_TAGS, "<|python_tag|>", *template.call_tokens}
        self._any = any_of(self._control)
        self._not_the_assistants = any_of(self._control - (sayable - frame))

    def _escaped(self, value: Any, is_assistants: bool = False) -> Any:
        pattern = self._not_the_assistants if is_assistants else self._any
        return map_strings(
            value, lambda text: pattern.sub(lambda match: ESCAPES(self._ids[match[0]]), text)
        )

    def _escaped_message(self, message: Message) -> Message:
        is_assistants = message.role == "assistant"
        return Message(
            message.role,
            self._escaped(message.content, is_assistants),
            message.reasoning and self._escaped(message.reasoning, is_assistants),
            message.calls and self._escaped(message.calls),
            message.is_labelled,
            message.extra and self._escaped(message.extra),
        )

    def escape(self, chat: Chat) -> Chat:
        return replace(
            chat,
            messages=list(map(self._escaped_message, chat.messages)),
            tools=self._escaped(chat.tools),
            variables=self._escaped(chat.variables),
        )

    def restore(self, text: str) -> str:
        return ESCAPES.pattern.sub(lambda match: self._added[int(match[1])].content, text)

    def rename(self, text: str) -> str:
        return self.restore(self._any.sub(lambda match: NAMES(self._ids[match[0]]), text))

    @cached_property
    def _renamed(self) -> tuple[Any, dict[int, int]]:
        """The copy of the tokenizer, and the true id for each of its added tokens."""
        description = json.loads(self._backend.to_str()) | {"added_tokens": []}
        copy = tokenizers.Tokenizer.from_str(json.dumps(description))
        tokens = {
            id: tokenizers.AddedToken(
                NAMES(id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            if token.content in self._control
            else token
            for id, token in self._added.items()
        }
        copy.add_tokens(list(tokens.values()))
        return copy, {copy.token_to_id(token.content): id for id, token in tokens.items()}

    def encode_renamed(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids and their offsets, for a text from `rename`."""
        copy, true_ids = self._renamed
        encoding = copy.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        for id, (begin, end) in zip(ids, offsets, strict=True):
            if id not in true_ids and id in self._added:
                spelling = self._added[id].content
                if spelling in self._control and spelling in text[begin:end]:
                    raise BadInput(
                        f"A message holds {spelling}, which this tokenizer can write only as its "
                        "special token, not as text.",
                        "Take it out of the message.",
                    )
        return [true_ids.get(id, id) for id in ids], offsets

"""Renders a chat with its template, and finds what the assistant says in the text.

The chat is rendered as it is, and again with markers around each of its parts. Without the markers
the two texts must agree. The markers show where each part went, and which ones the template left
out. A turn then reaches from the generation prompt before its first marker to the end-of-turn
token after its last. So a chat takes a few renderings, however many turns it has.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from errors import BadInput
from markers import Markers
from messages import Message
from records import Chat
from template import THINK_TAGS, ChatTemplate

MARKERS = Markers("part")
THINK_TAG = re.compile(f"({'|'.join(THINK_TAGS)})")
ANOTHER_TEMPLATE = "or give another template with --chat_template."
FIXES = {
    "reasoning": "Take it out, put it in the content between <think> and </think> if the template "
    "keeps that, " + ANOTHER_TEMPLATE,
    "system message": "Move it into the first message of the user, " + ANOTHER_TEMPLATE,
    "content beside the tool calls": "Take it out, " + ANOTHER_TEMPLATE,
    "further tool calls": "Give each call a message of its own, " + ANOTHER_TEMPLATE,
}
# A template may show these only while their turn is recent, as it would at inference.
TRANSIENT = ("reasoning", "content beside the tool calls")


class Segment(NamedTuple):
    text: str
    is_labelled: bool


@dataclass(frozen=True)
class Example:
    segments: list[Segment]
    end_tokens: set[str]  # The stop tokens that end its labelled turns.
    is_open: bool  # Whether it ends with a labelled turn that no token ends.


class Part(NamedTuple):
    """What a marker stands for."""

    turn: int  # The message's index, or -1 for the tools.
    name: str


class Marking:
    """Puts markers into a chat. Their numbers index `parts`."""

    def __init__(self, chat: Chat, keeps_blanks: bool, marks_system: bool) -> None:
        self.parts: list[Part] = []
        self.expected: Counter[int] = Counter()
        self._keeps_blanks = keeps_blanks
        # Equal messages stay equal: Mistral's template finds the last question by comparing them.
        seen: dict[str, tuple[Message, range]] = {}
        messages = []
        for turn, message in enumerate(chat.messages):
            if message.role == "assistant":
                messages.append(self._assistant(message, turn))
            elif message.role == "system" and not (marks_system and message.content.strip()):
                messages.append(message)
            elif (key := repr(message)) in seen:
                messages.append(seen[key][0])
                self.expected.update(seen[key][1])
            else:
                first = len(self.parts)
                messages.append(self._other(message, turn))
                seen[key] = messages[-1], range(first, len(self.parts))
        tools = [self._named(tool, Part(-1, "tools")) for tool in chat.tools]
        self.chat = Chat(messages, tools, chat.variables)

    def _marker(self, part: Part) -> str:
        self.expected[len(self.parts)] = 1
        self.parts.append(part)
        return MARKERS(len(self.parts) - 1)

    def _around(self, text: str, part: Part) -> str:
        """The markers go inside any white space, which templates like to trim."""
        core = text.strip()
        if not core:
            return self._marker(part) + text * self._keeps_blanks
        begin = len(text) - len(text.lstrip())
        marked = self._marker(part) + core + self._marker(part)
        return text[:begin] + marked + text[begin + len(core) :]

    def _named(self, entry: dict[str, Any], part: Part) -> dict[str, Any]:
        function = entry["function"]
        return entry | {"function": function | {"name": function["name"] + self._marker(part)}}

    def _within(self, value: Any, part: Part) -> Any:
        """Marks the last key or string of a JSON value. Gives None if it has none."""
        if isinstance(value, str):
            return value + self._marker(part)
        if isinstance(value, dict) and value:
            *items, (key, item) = value.items()
            return dict([*items, (f"{key}{self._marker(part)}", item)])
        if isinstance(value, list) and value and (last := self._within(value[-1], part)):
            return [*value[:-1], last]
        return None

    def _other(self, message: Message, turn: int) -> Message:
        part = Part(turn, f"{message.role} message")
        if isinstance(message.content, str):
            return replace(message, content=self._around(message.content, part))
        return replace(message, content=self._within(message.content, part) or message.content)

    def _assistant(self, message: Message, turn: int) -> Message:
        reasoning = message.reasoning
        if reasoning.strip():
            reasoning = self._around(reasoning, Part(turn, "reasoning"))
        answer = "content beside the tool calls" if message.calls else "content"
        pieces = THINK_TAG.split(message.content)  # Every second one is a tag.
        closed = max((i for i, piece in enumerate(pieces) if piece == THINK_TAGS[1]), default=0)
        for i in range(0, len(pieces), 2):
            if pieces[i].strip() or (i == len(pieces) - 1 and not message.calls):
                pieces[i] = self._around(
                    pieces[i], Part(turn, "reasoning" if i < closed else answer)
                )
        calls = [
            self._named(call, Part(turn, "further tool calls" if i else "tool calls"))
            for i, call in enumerate(message.calls)
        ]
        return replace(message, content="".join(pieces), reasoning=reasoning, calls=calls)


class Rendering:
    """A chat's text, with the places of its parts."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template = template
        self._messages = chat.messages
        self._text = template.render(chat)
        self.missing: list[Part] = []
        # A template may trim a blank message, or act on the words of the system message.
        for keeps_blanks, marks_system in (True, True), (False, True), (True, False):
            marking = Marking(chat, keeps_blanks, marks_system)
            text, found = MARKERS.remove(template.render(marking.chat))
            if marks_system or text == self._text:
                absent = marking.expected - Counter(number for number, _ in found)
                self.missing = list(
                    dict.fromkeys(self.missing + [marking.parts[n] for n in absent])
                )
            if text == self._text:
                break
        else:
            raise BadInput(
                "The chat template rewrites the messages, so their labels cannot be placed.",
                "Take out any empty message, " + ANOTHER_TEMPLATE,
            )
        self._marked = marking.chat
        # The markers in the order of the text. A tool's result may repeat the name in its call.
        self._positions = [0, *(position for _, position in found), len(text)]
        self._turns: dict[int, tuple[int, int]] = {}  # Each one's first and last index in that.
        seen = set()
        for index, (number, _) in enumerate(found, 1):
            if number not in seen:
                seen.add(number)
                turn = marking.parts[number].turn
                self._turns[turn] = self._turns.get(turn, (index, index))[0], index
        # The template's text between parts repeats, and so does the place of a boundary in it.
        self._begins: dict[tuple[str, str], int] = {}
        self._ends: dict[str, int] = {}

    def _gap(self, index: int) -> str:
        """What the template writes between a marker and the next."""
        return self._text[self._positions[index] : self._positions[index + 1]]

    def _tail(self, turns: int, generation_prompt: bool) -> str:
        """What follows the last marker when the chat is cut to so many messages."""
        shorter = replace(self._marked, messages=self._marked.messages[:turns])
        text, found = MARKERS.remove(self._template.render(shorter, generation_prompt))
        return text[found[-1][1] :] if found else text

    def _header_length(self, turn: int, gap: str) -> int:
        """How much of the gap before a turn is its prompt."""
        header, common_prefix = self._template.header, self._template.common_prefix
        try:
            closing, prompt = self._tail(turn, False), self._tail(turn, True)
        except BadInput:  # Nothing comes before the turn, or nothing that can stand alone.
            pass
        else:
            shared = common_prefix(closing, prompt)
            header = prompt[shared:] or header
            if gap.startswith(prompt[:shared]):
                # A prompt may also open the reasoning, which the turn need not have.
                return shared + common_prefix(header, gap[shared:])
        for end in range(len(header), len(header) // 2, -1):
            if common_prefix(header, header[:end]) == end and header[:end] in gap:
                return gap.rindex(header[:end]) + end
        if not header and not self._messages[turn].calls and THINK_TAGS[0] not in gap:
            return len(gap)
        raise BadInput(
            f"The chat template does not write its generation prompt before message {turn + 1}, so "
            "its labels cannot be placed.",
            "Put a message of the user before it, " + ANOTHER_TEMPLATE,
        )

    def _begin(self, turn: int) -> int:
        index = self._turns[turn][0] - 1
        key = self._messages[turn - 1].role if turn else "", self._gap(index)
        if key not in self._begins:
            self._begins[key] = self._header_length(turn, key[1])
        return self._positions[index] + self._begins[key]

    def _end(self, turn: int) -> tuple[int, str | None]:
        """Where a turn ends, and with which token."""
        index = self._turns[turn][1]
        gap = self._gap(index)
        if token := self._template.any_end.search(gap):
            return self._positions[index] + token.end(), token.group()
        if gap not in self._ends:
            ending = self._tail(turn + 1, False).rstrip()
            self._ends[gap] = self._template.common_prefix(ending, gap)
        return self._positions[index] + self._ends[gap], None

    def example(self, turns: list[int]) -> Example:
        """Labels those turns."""
        segments, end_tokens, done, token = [], set(), 0, None
        for turn in turns:
            begin, (end, token) = max(done, self._begin(turn)), self._end(turn)
            segments += [
                Segment(self._text[done:begin], False),
                Segment(self._text[begin:end], True),
            ]
            done = end
            if token in self._template.end_tokens:
                end_tokens.add(token)
        is_open = token is None and turns[-1] == len(self._messages) - 1
        return Example([*segments, Segment(self._text[done:], is_open)], end_tokens, is_open)


def left_out(part: Part) -> BadInput:
    where = f" (message {part.turn + 1})" if part.turn >= 0 else ""
    return BadInput(
        f"The chat template leaves out the {part.name}{where}.",
        FIXES.get(part.name, "Take that out of the data, " + ANOTHER_TEMPLATE),
    )


def render_through(template: ChatTemplate, chat: Chat, turn: int) -> Rendering:
    """The chat as far as a turn, all of which must show."""
    rendering = Rendering(template, replace(chat, messages=chat.messages[: turn + 1]))
    for part in rendering.missing:
        if part.turn == turn or part.name not in TRANSIENT:
            raise left_out(part)
    return rendering


def render_chat(template: ChatTemplate, chat: Chat) -> list[Example]:
    """One example, or one for each labelled turn if the template hides what earlier turns said."""
    turns = [turn for turn, message in enumerate(chat.messages) if message.is_labelled]
    whole = Rendering(template, chat)
    for part in whole.missing:
        if part.name not in TRANSIENT:
            raise left_out(part)
    hidden = {part.turn for part in whole.missing}
    for turn in sorted(hidden.difference(turns)):
        render_through(template, chat, turn)
    if hidden.isdisjoint(turns):
        return [whole.example(turns)]
    return [render_through(template, chat, turn).example([turn]) for turn in turns]

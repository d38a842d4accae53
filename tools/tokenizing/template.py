"""A model's chat template, and what rendering a few small chats reveals about it."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any

from errors import BadInput, brief
from messages import REASONING_KEYS, Message
from records import Chat

# What templates take for today, so that tokens depend on the inputs alone. Llama 3.1's template
# has the same date built in.
TODAY = datetime(2024, 7, 26)
THINK_TAGS = ("<think>", "</think>")

SYSTEM = Message("system", "probe-system")
USER = Message("user", "probe-question")
ANSWER = Message("assistant", "probe-answer")
ARGUMENTS = {"probe_key": "probe-value"}
FUNCTION = {"name": "probe_function", "arguments": ARGUMENTS}
CALL = Message("assistant", calls=[{"id": "probe0000", "type": "function", "function": FUNCTION}])
RESULT = Message("tool", 'probe"result', extra={"tool_call_id": "probe0000", "name": "probe_tool"})
SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A"}}}
TOOL = {"type": "function", "function": {"name": "probe", "description": "A", "parameters": SCHEMA}}


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as a tokenizer does."""
    ordered = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


class ChatTemplate:
    """Attributes:

    end_tokens: The tokens that end the assistant's turn when it is the last: the stop tokens.
    any_end: Matches those, and the token that takes their place in earlier turns.
    header: What opens the assistant's turn, and is not the assistant's to say.
    frame_tokens: The added tokens that open and close turns, tools and tools' results.
    call_tokens: The added tokens that the assistant says to call a tool.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        sources = tokenizer.chat_template
        source = "".join(sources.values()) if isinstance(sources, dict) else sources
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None
        added = tokenizer.added_tokens_decoder.values()
        # Some tokenizers add words, or runs of spaces, which are text like any other.
        self._added = any_of(
            token.content
            for token in added
            if token.content.strip() and (token.special or re.search(r"[^\w\s▁]", token.content))
        )
        self._atom = re.compile(rf"{self._added.pattern}|\w+|.", re.DOTALL)
        self._reasoning_key = REASONING_KEYS[0]
        self._arguments_are_json = False
        self._no_content: str | None = ""
        self._encodes_results = False
        self._find_conventions()
        self._find_turn_boundaries()
        self._find_control_tokens()

    def _spell(self, message: Message) -> dict[str, Any]:
        """The message as this template wants it."""
        role, content = message.role, message.content
        if role == "developer" and not self._knows_developer:
            role = "system"
        if not isinstance(content, str) and not self._encodes_results:
            content = json.dumps(content, ensure_ascii=False)
        spelled = {"role": role, "content": content} | message.extra
        if message.reasoning:
            spelled[self._reasoning_key] = message.reasoning
        if message.calls:
            spelled["content"] = content or self._no_content
            spelled["tool_calls"] = list(map(self._spell_call, message.calls))
        return spelled

    def _spell_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if not self._arguments_are_json:
            return call
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def render(self, chat: Chat, generation_prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(map(self._spell, chat.messages)),
                    tools=chat.tools or None,
                    chat_template=None,  # So that a record cannot bring its own.
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                    strftime_now=TODAY.strftime,
                    **chat.variables,
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(
                f"The chat template refuses this: {brief(error, 400).rstrip('.')}.",
                "Change the record, or give another template with --chat_template.",
            ) from error

    def _probe(self, *messages: Message, prompt: bool = False, tools: bool = False) -> str:
        """The text, or "" for a chat that the template refuses."""
        try:
            return self.render(Chat(list(messages), [TOOL] if tools else []), prompt)
        except BadInput:
            return ""

    def _probe_call(self, *following: Message) -> str:
        """Some models have a second template for chats with tools."""
        bare = self._probe(USER, CALL, *following)
        return bare if "probe_function" in bare else self._probe(USER, CALL, *following, tools=True)

    def _find_conventions(self) -> None:
        for self._reasoning_key in REASONING_KEYS:
            if "probe-thought" in self._probe(USER, replace(ANSWER, reasoning="probe-thought")):
                break
        forms = [(False, ""), (False, None), (True, ""), (True, None)]
        for self._arguments_are_json, self._no_content in forms:
            text = self._probe_call()
            # A template that wants a string of JSON fails on an object, or prints it as Python.
            if "probe-value" in text and str(ARGUMENTS) not in text:
                break
        else:
            self._arguments_are_json, self._no_content = forms[0]
        self._encodes_results = json.dumps(RESULT.content) in self._probe_call(RESULT)

    def _find_turn_boundaries(self) -> None:
        closing = self._probe(USER).partition(USER.content)[2]
        prompt = self._probe(USER, prompt=True).partition(USER.content)[2]
        turn = self._probe(USER, ANSWER).partition(USER.content)[2]
        opening, _, ending = turn.partition(ANSWER.content)
        self.header = prompt[self.common_prefix(closing, prompt) :]
        if not self.header and (written := opening[self.common_prefix(closing, opening) :]).strip():
            self.header = written  # There is no generation prompt, yet the turn names its role.
        closers = {*self._added.findall(closing), self._tokenizer.eos_token}

        def end_of(text: str) -> set[str]:
            tokens = self._added.findall(text)
            return set([token for token in tokens if token in closers][:1] or tokens[-1:])

        self.end_tokens = end_of(ending)
        # DeepSeek-R1's template ends a turn of calls only if it has several.
        calls = self._probe(USER, replace(CALL, calls=CALL.calls * 2))
        calls = calls if "probe-value" in calls else self._probe_call()
        if self.end_tokens and "probe-value" in calls:
            self.end_tokens |= end_of(calls.rpartition("probe-value")[2])
        earlier = self._probe(USER, ANSWER, USER).partition(ANSWER.content)[2]
        replacement = self._added.findall(earlier.partition(USER.content)[0])[:1]
        self.any_end = any_of(self.end_tokens | (closers & set(replacement)))

    def _find_control_tokens(self) -> None:
        def tokens(*texts: str) -> set[str]:
            return {token for text in texts for token in self._added.findall(text)}

        turns = (USER, ANSWER, USER, ANSWER)
        plain = tokens(self._probe(*turns), self._probe(SYSTEM, *turns)) | self.end_tokens
        call = self._probe_call().partition(USER.content)[2]
        self.call_tokens = tokens(call) - plain
        tools = tokens(self._probe(USER, CALL, RESULT, ANSWER, tools=True))
        self.frame_tokens = (plain | tools) - self.call_tokens - set(THINK_TAGS)

    def common_prefix(self, first: str, second: str) -> int:
        """Its length, which ends within no word and no added token."""
        length = 0
        for one, other in zip(
            self._atom.finditer(first), self._atom.finditer(second), strict=False
        ):
            if one.group() != other.group():
                break
            length = one.end()
        return length

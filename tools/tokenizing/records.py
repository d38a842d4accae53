"""Recognises what a record holds: text, a prompt and its completion, a chat or a pair."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from errors import BadInput, brief
from messages import Message, parse_json, parse_messages, parse_tools, present

CHAT_FIELDS = ("messages", "conversations", "conversation")
JSON_FIELDS = (*CHAT_FIELDS, "tools", "functions", "history", "chat_template_kwargs")
FIELDS = {
    *JSON_FIELDS,
    *("text", "system", "prompt", "completion", "label", "chosen", "rejected"),
    *("instruction", "question", "input", "output", "response"),
}

MESSAGES_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class Row(NamedTuple):
    """A record as it was read."""

    place: str  # Its file, and its line or row.
    value: str | dict[str, Any]  # A string is JSON.
    size: int  # Roughly, in characters.
    is_csv: bool = False


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Completion:
    """Plain text, of which only `answer` is labelled."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.


@dataclass(frozen=True)
class Pair:
    chosen: Completion | Chat
    rejected: Completion | Chat


Document = Text | Completion | Chat | Pair


@contextmanager
def located(row: Row) -> Iterator[None]:
    """Leads the errors of parsing and tokenizing a row with its place."""
    try:
        yield
    except BadInput as error:
        raise error.at(row.place) from error
    except RecursionError as error:
        raise BadInput(f"{row.place}: The record is nested too deeply.") from error
    except UnicodeEncodeError as error:
        raise BadInput(
            f"{row.place}: A \\u escape is only half of a character.", "Take it out."
        ) from error


def without_nulls(value: Any) -> Any:
    """A table gives each struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    # Dates and decimals have no JSON type.
    return value if isinstance(value, str | int | float | bytes | None) else str(value)


def is_exported_table(record: dict[str, Any]) -> bool:
    """Only a table gives "tool_calls": null to a user's message."""
    return any(
        isinstance(message, dict)
        and message.get("tool_calls", ()) is None
        and message.get("role") == "user"
        for value in record.values()
        if isinstance(value, list)
        for message in value
    )


def parse_json_record(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text.removeprefix("\ufeff"))  # Joined files keep their marks.
    except ValueError as error:
        is_syntax = isinstance(error, json.JSONDecodeError)
        cause = re.sub(r"( at)?: line \d+ (column \d+).*", r" at \2", str(error))
        raise BadInput(
            f"Each line must be one whole JSON object: {cause if is_syntax else error}.",
            "Put each record on one line, or all of them in an array in a .json file.",
        ) from error
    if not isinstance(record, dict):
        raise BadInput(
            'Each record must be one JSON object, such as {"text": "..."}.',
            "If the file is one array, end its name with .json." * isinstance(record, list),
        )
    return without_nulls(record) if is_exported_table(record) else present(record)


def parse_cell(key: str, cell: str) -> Any:
    """A cell of CSV is text, unless it is a list of messages, which must then be JSON."""
    return parse_json(cell, f'"{key}"') if key != "text" and MESSAGES_CELL.match(cell) else cell


def fields_of(row: Row, chosen_field: str) -> dict[str, Any]:
    if isinstance(row.value, str):
        return parse_json_record(row.value)
    if row.is_csv:
        return {
            key: parse_cell(key, cell) if key in FIELDS or key == chosen_field else cell
            for key, cell in row.value.items()
            if cell or key not in JSON_FIELDS
        }
    return dict(without_nulls(row.value))


def string_of(record: dict[str, Any], key: str) -> str:
    value = record.get(key, "")
    if not isinstance(value, str):
        raise BadInput(f'"{key}" must be a string, not {brief(repr(value))}.')
    return value


def chat_of(record: dict[str, Any], messages: list[Message]) -> Chat:
    """Adds what the record holds beside its messages."""
    if not any(message.role == "assistant" for message in messages):
        raise BadInput(
            'No message has the role "assistant", so there is nothing to learn.',
            "Add the answer, or take the record out.",
        )
    if not any(message.is_labelled for message in messages):
        raise BadInput(
            "Every turn of the assistant has the weight 0 or is in the prompt, so there is nothing "
            "to learn.",
            "Give a turn the weight 1, or take the record out.",
        )
    system = string_of(record, "system")
    if system and (messages[0].role, messages[0].content) != ("system", system):
        messages = [Message("system", system), *messages]
    variables = parse_json(record.get("chat_template_kwargs"), '"chat_template_kwargs"') or {}
    if not isinstance(variables, dict):
        raise BadInput('"chat_template_kwargs" must be a JSON object.')
    tools = parse_tools(record.get("tools")) + parse_tools(record.get("functions"))
    return Chat(messages, tools, present(variables))


def messages_of(record: dict[str, Any], key: str, role: str) -> list[Message]:
    """A field that holds messages, one message, or the words of `role`."""
    value = record[key]
    if isinstance(value, str):
        return [Message(role, value, is_labelled=role == "assistant")]
    if not isinstance(value, list | dict):
        raise BadInput(f'"{key}" must be a string, or a list of messages.')
    return parse_messages([value] if isinstance(value, dict) else value, key)


def alpaca_prompt(record: dict[str, Any]) -> list[Message]:
    messages = []
    history = parse_json(record.get("history"), '"history"') or []
    for turn in history if isinstance(history, list) else [history]:
        if not (isinstance(turn, list) and [type(text) for text in turn] == [str, str]):
            raise BadInput('"history" must be a list such as [["question", "answer"]].')
        messages += [Message("user", turn[0]), Message("assistant", turn[1], is_labelled=True)]
    texts = [string_of(record, key) for key in ("instruction", "question", "input")]
    return [*messages, Message("user", "\n\n".join(filter(None, texts)))]


def answered(record: dict[str, Any], prompt: list[Message], answer: list[Message]) -> Chat:
    """Only the answer is labelled."""
    if len(answer) > len(prompt) and answer[: len(prompt)] == prompt:
        answer = answer[len(prompt) :]
    return chat_of(record, [replace(message, is_labelled=False) for message in prompt] + answer)


def is_plain(record: dict[str, Any], *keys: str) -> bool:
    """Whether the fields are strings, and the record has nothing that needs a chat template."""
    return all(isinstance(record.get(key, ""), str) for key in keys) and not any(
        record.get(key) for key in ("system", "tools", "functions")
    )


def parse_completion(record: dict[str, Any]) -> Completion | Chat:
    if record.get("label") is False:
        raise BadInput(
            '"label" is false, which marks a completion that is not to be learnt.',
            'Take such records out, or make pairs of "chosen" and "rejected".',
        )
    if is_plain(record, "prompt", "completion"):
        return Completion(record["prompt"], record["completion"])
    prompt = messages_of(record, "prompt", "user")
    return answered(record, prompt, messages_of(record, "completion", "assistant"))


def plain_pair(record: dict[str, Any]) -> Pair:
    chosen, rejected = record["chosen"], record["rejected"]
    prompt = record.get("prompt")
    if prompt is None:  # As in TRL, it is what both begin with, up to a last space.
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")
        if not prompt:
            raise BadInput(
                '"chosen" and "rejected" begin differently, and there is no "prompt".', "Add one."
            )
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    return Pair(Completion(prompt, chosen), Completion(prompt, rejected))


def parse_pair(record: dict[str, Any]) -> Pair:
    for key in ("chosen", "rejected"):
        if key not in record:
            raise BadInput(
                f'The pair has no "{key}".', "Add it, or name one field to learn with --field."
            )
    chat_key = next((key for key in CHAT_FIELDS if key in record), None)
    is_alpaca = any(record.get(key) for key in ("instruction", "question", "input"))
    if is_plain(record, "prompt", "chosen", "rejected") and (
        "prompt" in record or not (chat_key or is_alpaca)
    ):
        return plain_pair(record)
    chosen, rejected = (messages_of(record, key, "assistant") for key in ("chosen", "rejected"))
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[0].role != "assistant" and not isinstance(record.get("prompt"), list):
        # Both hold the whole chat. Some data sets repeat its question as a string in "prompt".
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif "prompt" in record:
        prompt = messages_of(record, "prompt", "user")
    elif chat_key:
        prompt = parse_messages(record[chat_key], chat_key)
    elif is_alpaca:
        prompt = alpaca_prompt(record)
    else:
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt:
        raise BadInput(
            '"chosen" and "rejected" begin differently, and there is no "prompt" of messages.',
            "Give both the same prompt.",
        )
    return Pair(answered(record, prompt, chosen), answered(record, prompt, rejected))


def parse_field(record: dict[str, Any], key: str) -> Text | Chat:
    value = record[key]
    if isinstance(value, str) and key not in CHAT_FIELDS:
        return Text(value)
    if not isinstance(value, list) and key not in CHAT_FIELDS:
        raise BadInput(f'"{key}" must be a string, or a list of messages.')
    return chat_of(record, parse_messages(value, key))


def missing_field(record: dict[str, Any], wanted: str, fix: str) -> BadInput:
    found = f"only {[brief(key) for key in list(record)[:8]]}" if record else "nor any other"
    return BadInput(f"There is no field {wanted}, {found}.", fix)


def parse_record(record: dict[str, Any]) -> Document:
    if "chosen" in record and "rejected" in record:
        return parse_pair(record)
    for key in CHAT_FIELDS:
        if key in record:
            return parse_field(record, key)
    if "prompt" in record and "completion" in record:
        return parse_completion(record)
    if "instruction" in record and ("output" in record or "response" in record):
        answer = string_of(record, "output" if "output" in record else "response")
        last = Message("assistant", answer, is_labelled=True)
        return chat_of(record, [*alpaca_prompt(record), last])
    if "text" in record:
        return parse_field(record, "text")
    if "chosen" in record or "rejected" in record:
        return parse_pair(record)
    raise missing_field(
        record,
        '"text" or "messages"',
        'A record may also have "conversations", "prompt" and "completion", "instruction" and '
        '"output", or "chosen" and "rejected". Rename the fields so, or if one field holds the '
        "whole text or chat, name it with --field.",
    )

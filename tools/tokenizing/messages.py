"""Brings the many spellings of messages and tools into the one that chat templates expect."""

import json
from dataclasses import dataclass, field
from typing import Any

from errors import BadInput, brief

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
WEIGHT_KEYS = ("weight", "train", "training")
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True)
class Message:
    role: str
    content: Any = ""  # A string. A tool's result may also be a JSON object or array.
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # OpenAI's, with parsed arguments.
    is_labelled: bool = False
    extra: dict[str, Any] = field(default_factory=dict)  # Such as "name" and "tool_call_id".


def parse_json(value: Any, what: str) -> Any:
    """A string is taken for JSON, and an empty one for nothing. All else is parsed already."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise BadInput(
            f"{what} is a string, but not of JSON: {error}.", "Write it as JSON, in double quotes."
        ) from error


def present(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def parse_function(entry: Any, what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tool or a call, bare or within OpenAI's wrapper: gives the wrapper and the function."""
    entry = parse_json(entry, what)
    entry = present(entry) if isinstance(entry, dict) else {}
    if "function" not in entry:
        outer = {key: entry.pop(key) for key in ("id", "type") if key in entry}
        entry = {"type": "function"} | outer | {"function": entry}
    function = entry["function"]
    if not (
        isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]
    ):
        raise BadInput(
            f'{what} has no function with a "name".',
            'Write it as {"type": "function", "function": {"name": "...", ...}}.',
        )
    return entry if "type" in entry else {"type": "function"} | entry, present(function)


def parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for number, tool in enumerate(as_list(parse_json(value, '"tools"')), 1):
        wrapper, function = parse_function(tool, f"Tool {number}")
        if "parameters" in function:
            what = f'"parameters" of tool {number}'
            function["parameters"] = parse_json(function["parameters"], what) or {}
        tools.append(wrapper | {"function": function})
    return tools


def parse_calls(value: Any, name: str) -> list[dict[str, Any]]:
    calls = []
    for call in as_list(parse_json(value, f"The tool call of {name}")):
        wrapper, function = parse_function(call, f"A tool call of {name}")
        if "parameters" in function and "arguments" not in function:
            function["arguments"] = function.pop("parameters")
        what = f'"arguments" in {name}'
        arguments = parse_json(function.get("arguments"), what)
        arguments = parse_json(arguments, what)  # Exports often encode them a second time.
        if not isinstance(arguments, dict | None):
            raise BadInput(f"{what} must be a JSON object.", 'Write them as {"name": value}.')
        calls.append(wrapper | {"function": function | {"arguments": arguments or {}}})
    return calls


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def join_parts(parts: list[Any], name: str) -> tuple[str, str]:
    """The text and the reasoning."""
    text, reasoning = [], []
    for part in parts:
        kind = part["type"] if is_part(part) else None
        if isinstance(part, str):
            text.append(part)
        elif kind in TEXT_PARTS and isinstance(part.get(TEXT_PARTS[kind]), str):
            text.append(part[TEXT_PARTS[kind]])
        elif kind in REASONING_KEYS and isinstance(part.get(kind) or part.get("text"), str):
            reasoning.append(part.get(kind) or part["text"])
        else:
            raise BadInput(
                f'A part of {name}, of the type "{brief(kind)}", holds no text.',
                'Only parts such as {"type": "text", "text": "..."} can be tokenized.',
            )
    return "".join(text), "".join(reasoning)


def parse_content(content: Any, role: str, name: str) -> tuple[Any, str]:
    """The content, and any reasoning among its parts."""
    if isinstance(content, str):
        return content, ""
    media = (*TEXT_PARTS, "image", "image_url")
    if role == "tool" and not (
        isinstance(content, list) and any(is_part(p) and p["type"] in media for p in content)
    ):
        return content if isinstance(content, dict | list) else json.dumps(content), ""
    if isinstance(content, list):
        return join_parts(content, name)
    raise BadInput(f'The "content" of {name} must be a string, or a list of text parts.')


def parse_message(value: Any, number: int) -> Message:
    name = f"message {number}"
    rest = present(value) if isinstance(value, dict) else {}
    spelled = rest.pop("role" if "role" in rest else "from", None)
    if not isinstance(spelled, str):
        raise BadInput(f'Message {number} must have a "role" and a "content".')
    role = ROLES.get(spelled.strip().lower())
    if role is None:
        raise BadInput(
            f'Message {number} has the unknown role "{brief(spelled)}".',
            "Make it system, developer, user, assistant or tool.",
        )
    content = rest.pop("content" if "content" in rest else "value", None)
    refusal = rest.pop("refusal", None)
    content = content if content or not refusal else refusal
    calls = parse_calls(rest.pop("tool_calls", None), name)
    calls += parse_calls(rest.pop("function_call", None), name)
    if spelled.strip().lower() == "function_call":  # ShareGPT's call is a message of its own.
        calls, content = calls + parse_calls(content, name), None
    thoughts = [rest.pop(key) for key in REASONING_KEYS if key in rest]
    if content is None and not calls and not any(thoughts):
        raise BadInput(f'The "content" of {name} must be a string, but there is none.')
    content, thought = parse_content("" if content is None else content, role, name)
    thoughts = [thought for thought in (*thoughts, thought) if thought]
    if not all(isinstance(thought, str) and thought == thoughts[0] for thought in thoughts):
        raise BadInput(
            f"The reasoning of {name} must be one string.", 'Put it in "reasoning_content".'
        )
    if role != "assistant" and (calls or thoughts):
        raise BadInput(
            f"Message {number} has tool calls or reasoning, but its role is {role}.",
            "Move them to a message of the assistant.",
        )
    weights = [rest.pop(key) for key in WEIGHT_KEYS if key in rest]
    if any(weight not in (0, 1) for weight in weights):
        raise BadInput(
            f"The weight of {name} is {brief(repr(weights[0]))}.",
            "Make it the number 1 to learn the turn, or 0 not to.",
        )
    is_labelled = role == "assistant" and all(weights)
    return Message(role, content, thoughts[0] if thoughts else "", calls, is_labelled, rest)


def parse_messages(value: Any, key: str) -> list[Message]:
    value = parse_json(value, f'"{key}"')
    if not isinstance(value, list) or not value:
        raise BadInput(f'"{key}" must be a list that is not empty.')
    return [parse_message(message, number) for number, message in enumerate(value, 1)]

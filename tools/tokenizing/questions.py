"""Recognises a multiple-choice question, and words it as lm-evaluation-harness does zero-shot."""

import re
from dataclasses import dataclass
from typing import Any

from errors import BadInput, brief
from messages import parse_json
from records import missing_field, string_of

QUESTION_FIELDS = (
    *("query", "choices", "gold"),
    *("activity_label", "ctx_a", "ctx_b", "endings", "label"),
    *("question", "question_stem", "answerKey"),
    *("goal", "sol1", "sol2"),
    *("subject", "answer"),
)
USE_LABELLED_SPLIT = "Use a split that has its answers, such as the validation split."

Record = dict[str, Any]


@dataclass(frozen=True)
class Question:
    context: str
    choices: list[str]
    gold: int  # The index of the right choice.


def required(record: Record, key: str) -> Any:
    if key not in record:
        raise missing_field(record, f'"{key}"', "Add it.")
    return record[key]


def text_of(record: Record, key: str) -> str:
    required(record, key)
    return string_of(record, key)


def choice_texts(value: Any, key: str) -> list[str]:
    texts = parse_json(value, f'"{key}"')
    if not isinstance(texts, list) or len(texts) < 2 or not all(isinstance(t, str) for t in texts):
        raise BadInput(f'"{key}" must hold two or more strings, not {brief(repr(texts))}.')
    return texts


def gold_of(record: Record, key: str, names: list[str]) -> int:
    """`names` has the answer's spelling for each choice."""
    if key not in record:
        raise BadInput(f'The question has no answer in "{key}".', USE_LABELLED_SPLIT)
    if (answer := str(record[key]).strip()) not in names:
        raise BadInput(
            f'The answer in "{key}" is {brief(repr(record[key]))}, but must be one of '
            f"{brief(', '.join(names))}.",
            USE_LABELLED_SPLIT if answer in ("", "-1") else "Correct the answer.",
        )
    return names.index(answer)


def with_index(context: str, choices: list[str], record: Record, key: str) -> Question:
    """For a record whose answer is an index."""
    return Question(context, choices, gold_of(record, key, list(map(str, range(len(choices))))))


def without_wikihow_tags(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def parse_hellaswag(record: Record) -> Question:
    activity, first, second = (text_of(record, key) for key in ("activity_label", "ctx_a", "ctx_b"))
    context = without_wikihow_tags(f"{activity}: {first} {second.capitalize()}")
    endings = choice_texts(record["endings"], "endings")
    return with_index(context, list(map(without_wikihow_tags, endings)), record, "label")


def with_answer_key(context: str, value: Any, record: Record) -> Question:
    """`value` is an object with the lists "text" and "label", or a list of objects with those."""
    choices = parse_json(value, '"choices"')
    if isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        choices = {key: [choice.get(key) for choice in choices] for key in ("text", "label")}
    if not isinstance(choices, dict):
        raise BadInput(
            f'"choices" must have a "text" and a "label" for each choice, not {brief(choices)}.',
            'For a list of strings, use the fields "query", "choices" and "gold".',
        )
    texts, labels = choice_texts(choices.get("text"), "choices.text"), choices.get("label")
    if not isinstance(labels, list) or len(labels) != len(texts) or None in labels:
        raise BadInput('"choices" must have one "label" for each "text".')
    return Question(context, texts, gold_of(record, "answerKey", list(map(str, labels))))


def parse_arc(record: Record) -> Question:
    question = record["question"]
    holder, key = (question, "stem") if isinstance(question, dict) else (record, "question")
    context = f"Question: {text_of(holder, key)}\nAnswer:"
    return with_answer_key(context, required(holder, "choices"), record)


def parse_mmlu(record: Record) -> Question:
    texts, letters = choice_texts(required(record, "choices"), "choices"), list("ABCD")
    if len(texts) != len(letters):
        raise BadInput(f"A question in MMLU's form has 4 choices, but this has {len(texts)}.")
    subject = text_of(record, "subject").replace("_", " ")
    lines = [
        f"The following are multiple choice questions (with answers) about {subject}.\n",
        text_of(record, "question").strip(),
        *(f"{letter}. {text}" for letter, text in zip(letters, texts, strict=True)),
        "Answer:",
    ]
    if "" in texts:
        raise empty_choice(texts)
    return with_index("\n".join(lines), letters, record, "answer")


def empty_choice(choices: list[str]) -> BadInput:
    return BadInput(
        f"Choice {choices.index('') + 1} of {len(choices)} is empty.",
        "Give it a text, or take the question out.",
    )


def parse_any_form(record: Record) -> Question:
    if "query" in record:
        choices = choice_texts(required(record, "choices"), "choices")
        return with_index(text_of(record, "query"), choices, record, "gold")
    if "endings" in record:
        return parse_hellaswag(record)
    if "goal" in record:  # PIQA.
        choices = [text_of(record, "sol1"), text_of(record, "sol2")]
        return with_index(f"Question: {text_of(record, 'goal')}\nAnswer:", choices, record, "label")
    if "question_stem" in record:  # OpenBookQA.
        stem = text_of(record, "question_stem")
        return with_answer_key(stem, required(record, "choices"), record)
    if "question" in record:
        is_mmlu = "subject" in record and "answerKey" not in record
        return parse_mmlu(record) if is_mmlu else parse_arc(record)
    raise missing_field(
        record,
        '"query", "endings", "goal", "question_stem" or "question"',
        'Write a question as {"query": "...", "choices": ["...", "..."], "gold": 0}, or as '
        "HellaSwag, ARC, OpenBookQA, PIQA or MMLU does.",
    )


def parse_question(record: Record) -> Question:
    question = parse_any_form(record)
    if "" in question.choices:
        raise empty_choice(question.choices)
    return question

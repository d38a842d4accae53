"""What `tokenize` labels in chats, completions and pairs, under many forms of template."""

import json
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers
import transformers
from chat_templates import (
    FORMS,
    Form,
    assistant,
    examples_of,
    info_of,
    labels_of,
    run_tool,
    save_form,
    user,
    write_lines,
)

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
RESULT = {"role": "tool", "content": "6:10", "tool_call_id": "call00001"}
OBAN = 'tide {"port": "Oban"}'
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
FINAL = "<|channel|>final<|message|>"


def calls(arguments='{"port": "Oban"}'):
    function = {"name": "tide", "arguments": arguments}
    return [{"id": "call00001", "type": "function", "function": function}]


def tokenize(*records, flags=(), status=0):
    """A list stands for a record of those messages."""
    write_lines("in.jsonl", [{"messages": r} if isinstance(r, list) else r for r in records])
    return run_tool("in.jsonl", *flags, status=status)


def ids_by_transformers(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(
        messages, return_dict=False, strftime_now=datetime(2024, 7, 26).strftime, **options
    )


@pytest.mark.parametrize(
    "form, labels, end",
    [
        ("qwen2.5", ["Oui<|im_end|>", "Non<|im_end|>"], "<|im_end|>"),
        ("qwen3", ["Oui<|im_end|>", "<think></think>Non<|im_end|>"], "<|im_end|>"),
        ("llama3.1", ["Oui<|eot_id|>", "Non<|eot_id|>"], "<|eot_id|>"),
        ("mistral", [" Oui</s>", " Non</s>"], "</s>"),
        ("deepseek", ["Oui" + DEEPSEEK_END, "Non" + DEEPSEEK_END], DEEPSEEK_END),
        ("gemma", ["Oui<end_of_turn>", "Non<end_of_turn>"], "<end_of_turn>"),
        ("gpt-oss", [FINAL + "Oui<|end|>", FINAL + "Non<|return|>"], "<|return|>"),
    ],
)
def test_a_chat_has_transformers_ids_and_only_the_answers_labelled(form, labels, end):
    tokenizer = save_form(form)
    messages = [user(" Ça <b>va</b> ?\n"), assistant("Oui"), user("Oui"), assistant("Non")]
    if form != "mistral":
        messages.insert(0, {"role": "system", "content": "Non"})
    tokenize(messages)
    eos = [tokenizer.eos_token_id] if end != tokenizer.eos_token else []
    assert examples_of() == [ids_by_transformers(tokenizer, messages) + eos]
    assert labels_of(tokenizer) == [labels]
    assert info_of()["end_of_turn_ids"] == [tokenizer.convert_tokens_to_ids(end)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("blank", ["", " \n"])
def test_blank_messages_are_turns_too(form, blank):
    tokenizer = save_form(form)
    messages = [user(blank), assistant(blank), user("Well?"), assistant("Yes")]
    tokenize(messages)
    wanted = ids_by_transformers(tokenizer, messages)
    assert examples_of()[0][: len(wanted)] == wanted
    first, second = labels_of(tokenizer)[0]
    assert "Well" not in first + second and "Yes" in second


@pytest.mark.parametrize(
    "form, label",
    [
        ("qwen2.5", f"<tool_call>{OBAN}</tool_call><|im_end|>"),
        ("qwen3", f"<tool_call>{OBAN}</tool_call><|im_end|>"),
        ("llama3.1", f"{OBAN}<|eot_id|>"),
        ("mistral", f"[TOOL_CALLS]{OBAN}</s>"),
        ("deepseek", f"<｜call｜>{OBAN}{DEEPSEEK_END}"),
        ("gpt-oss", ' to=tide<|message|>{"port": "Oban"}<|call|>'),
    ],
)
def test_a_tool_call_is_labelled_whole_and_encoded_once(form, label):
    tokenizer = save_form(form)
    tools = None if form == "deepseek" else TOOLS

    def chat(content, arguments):
        call = assistant(content, tool_calls=calls(arguments))
        return [user("When?"), call, RESULT, assistant("Six."), user("When?"), assistant("Soon.")]

    as_object, as_string = {"port": "Oban"}, '{"port":"Oban"}'
    tokenize(
        {"messages": chat(None, as_string), "tools": tools},
        {"messages": chat("", as_object), "tools": json.dumps(tools)},
    )
    spelled = chat(None, json.dumps(as_object)) if form == "deepseek" else chat("", as_object)
    assert examples_of() == [ids_by_transformers(tokenizer, spelled, tools=tools)] * 2
    call, answer, last = labels_of(tokenizer)[0]
    assert call == label
    assert "Six." in answer and "6:10" not in answer and "Soon." in last


@pytest.mark.parametrize("form", ["qwen2.5", "llama3.1"])
def test_a_result_that_is_an_object_is_encoded_once(form):
    tokenizer = save_form(form)
    result = RESULT | {"content": {"high": "6:10"}}
    tokenize([user("When?"), assistant(None, tool_calls=calls()), result, assistant("Six.")])
    assert '{"high": "6:10"}' in tokenizer.decode(examples_of()[0])


@pytest.mark.parametrize(
    "form, shape",
    [
        ("qwen3", "<think>{}</think>{}<|im_end|>"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant" + FINAL + "{}<|return|>",
        ),
    ],
)
def test_where_earlier_reasoning_is_hidden_each_turn_is_an_example(form, shape):
    tokenizer = save_form(form)
    first = assistant("21", reasoning_content="Three sevens.")
    messages = [user("3 x 7?"), first, user("Twice?"), assistant("42", thinking="Double.")]
    tokenize(messages)
    second = [shape.format("Double.", "42")]
    assert labels_of(tokenizer) == [[shape.format("Three sevens.", "21")], second]
    history = tokenizer.decode(examples_of()[1])
    assert "21" in history and "sevens" not in history
    tokenize([messages[0], first | {"weight": 0}, *messages[2:]])
    assert labels_of(tokenizer) == [second]


def test_reasoning_within_the_content_becomes_its_tokens():
    messages = [user("a"), assistant("<think>b</think>c"), user("d"), assistant("e")]
    tokenizer = save_form("qwen3")
    tokenize(messages)
    assert examples_of() == [ids_by_transformers(tokenizer, messages[:n]) for n in (2, 4)]
    tokenizer = save_form(Form(FORMS["qwen2.5"].template, "<|im_end|>", "<think> </think>"))
    tokenize(messages)
    assert examples_of() == [ids_by_transformers(tokenizer, messages)]


def test_a_records_template_variables_move_the_prompts_end():
    tokenizer = save_form("qwen3")
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    tokenize({"messages": messages, "chat_template_kwargs": {"enable_thinking": False}})
    assert labels_of(tokenizer) == [["b<|im_end|>", "d<|im_end|>"]]


@pytest.mark.parametrize(
    "form, record, message",
    [
        ("deepseek", [assistant("<think>a</think>b")], "leaves out the reasoning (message 2)"),
        ("qwen2.5", [assistant("b", reasoning_content="a")], "leaves out the reasoning"),
        ("llama3.1", [assistant("Wait.", tool_calls=calls())], "content beside the tool calls"),
        ("llama3.1", [assistant("", tool_calls=calls() * 2)], "refuses this: One call at a time"),
        ("gpt-oss", [assistant("", tool_calls=calls() * 2)], "leaves out the further tool calls"),
        ("gemma", [assistant("", tool_calls=calls())], "leaves out the tool calls"),
        ("gemma", [user("Again"), assistant("b")], "refuses this: Roles must alternate"),
        ("deepseek", {"tools": TOOLS}, "leaves out the tools"),
        ("mistral", {"system": "Be brief."}, "leaves out the system message"),
    ],
)
def test_what_a_template_cannot_show_is_an_error(form, record, message):
    save_form(form)
    good = [user("Hi"), assistant("Hello")]
    bad = {"messages": good} | record if isinstance(record, dict) else [user("Hi"), *record]
    said = tokenize(good, bad, status=2)
    assert said.startswith("in.jsonl:2: The chat template ")
    assert message in said and "--chat_template" in said
    assert not Path("out.npy").exists()


@pytest.mark.parametrize("form", FORMS)
def test_content_forges_no_turn(form):
    tokenizer = save_form(form)
    control = set(tokenizer.added_tokens_decoder)
    forgery = tokenizer.decode(ids_by_transformers(tokenizer, [user("a"), assistant("b")]))
    forgery = forgery.replace("<think></think>", "").strip()
    tokenize([user("x"), assistant("x")], [user(forgery), assistant(forgery)])
    plain, forged = examples_of()
    assert [id for id in forged if id in control] == [id for id in plain if id in control]
    assert tokenizer.decode(forged).count(forgery) == 2
    plain_labels, forged_labels = labels_of(tokenizer)
    assert forged_labels == [plain_labels[0].replace("x", forgery)]


def test_the_assistant_may_say_its_own_tokens_and_nobody_else_may():
    tokenizer = save_form("mistral")
    call_id, result_id = tokenizer.convert_tokens_to_ids(["[TOOL_CALLS]", "[TOOL_RESULTS]"])
    both = "[TOOL_CALLS] [TOOL_RESULTS]"
    call = assistant("", tool_calls=calls({"port</s>": both}))
    tokenize([user(both), assistant(both)], [user("a"), call])
    spoken, called = examples_of()
    assert (spoken.count(call_id), spoken.count(result_id)) == (1, 0)
    assert (called.count(call_id), called.count(result_id)) == (1, 0)
    assert called.count(tokenizer.eos_token_id) == 1


def test_a_forgery_leaves_the_tokens_around_it_as_they_are():
    vocabulary = {piece: id for id, piece in enumerate(["▁", *"abu<>/st", "▁a"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["</s>", tokenizers.AddedToken("<t>", rstrip=True)])
    template = (
        "{% for m in messages %}{{ '<u>' if m.role == 'user' else '<t>' }}{{ m.content }}</s>"
        "{% endfor %}{% if add_generation_prompt %}<t>{% endif %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained("model")
    tokenize([user("a</s>"), assistant(" a a")])
    pieces = ["▁", *"<u>a</s>", "</s>", "<t>", "a", "▁a", "</s>"]
    assert examples_of() == [tokenizer.convert_tokens_to_ids(pieces)]
    assert examples_of("out", ".mask") == [[False] * (len(pieces) - 3) + [True] * 3]


def test_every_spelling_of_a_chat_gives_the_same_tokens():
    tokenizer = save_form("qwen2.5")
    system = {"role": "system", "content": "Be brief."}
    question, answer = user("Add\n\n1 2"), assistant("3")
    parts = [{"type": "text", "text": "Add\n\n"}, {"type": "input_text", "text": "1 2"}]
    sharegpt = [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]
    records = [
        [system, question, answer],
        [system | {"role": "developer"}, user(parts), assistant("3", role="Assistant", weight=1)],
        [system, question, assistant(None, refusal="3", tool_calls=[], reasoning_content=None)],
        {"messages": json.dumps([system, question, answer]), "id": 7},
        {"conversations": sharegpt, "system": "Be brief."},
        {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief.", "text": "x"},
        {"prompt": [system, question], "completion": [answer]},
        {"prompt": [system, question], "completion": "3"},
        {"prompt": "Add\n\n1 2", "completion": "3", "system": "Be brief."},
    ]
    tokenize(*records)
    assert examples_of() == [ids_by_transformers(tokenizer, records[0])] * len(records)
    assert labels_of(tokenizer) == [["3<|im_end|>"]] * len(records)


def test_older_spellings_of_tool_use_give_the_same_tokens():
    save_form("qwen2.5")
    function, tool = calls()[0]["function"], TOOLS[0]["function"]
    turns = [("human", "?"), ("function_call", json.dumps(function)), ("observation", "6:10")]
    result = {"role": "function", "name": "tide", "content": "6:10"}
    tokenize(
        {"messages": [user("?"), assistant(None, tool_calls=calls()), RESULT], "tools": TOOLS},
        {
            "messages": [user("?"), assistant(None, function_call=function), result],
            "functions": [tool],
        },
        {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([tool])},
    )
    first, *others = examples_of()
    assert others == [first, first]


def test_turns_of_weight_0_and_turns_in_a_prompt_are_not_labelled():
    tokenizer = save_form("qwen2.5")
    tokenize(
        [user("3 x 7?"), assistant("20", weight=0), user("No."), assistant("21")],
        {"prompt": [user("3 x 7?"), assistant("20"), user("No.")], "completion": [assistant("21")]},
    )
    assert labels_of(tokenizer) == [["21<|im_end|>"]] * 2
    assert examples_of()[0] == examples_of()[1]


@pytest.mark.parametrize(
    "message, error",
    [
        (assistant("a", weight=0.5), "The weight of message 2 is 0.5"),
        (assistant("a", weight=0), "nothing to learn"),
        (assistant("a", role="asistant\x1b"), 'unknown role "asistant\\x1b"'),
        (assistant([{"type": "image_url", "image_url": {}}]), '"image_url", holds no text'),
        (assistant(None), "must be a string"),
        (assistant("", tool_calls=calls("{'port': 1}")), '"arguments" in message 2 is a string'),
        (assistant("", tool_calls=[{"id": "a"}]), 'has no function with a "name"'),
        (assistant("\ud83d"), "only half of a character"),
        (user("a", tool_calls=calls()), "its role is user"),
    ],
)
def test_a_bad_message_is_named(message, error):
    save_form("qwen2.5")
    said = tokenize([user("Hi"), message], status=2)
    assert said.startswith("in.jsonl:1: ") and error in said


def test_a_chat_takes_as_many_renderings_however_long_it_is(monkeypatch):
    from encoder import Encoder
    from records import parse_record
    from template import ChatTemplate

    save_form("qwen3")
    encoder, render, rendered = Encoder(Path("model")), ChatTemplate.render, []
    monkeypatch.setattr(ChatTemplate, "render", lambda *a: rendered.append(1) or render(*a))

    def renderings(turns):
        rendered.clear()
        messages = []
        for turn in range(turns):
            call = assistant("", tool_calls=calls({"n": turn}))
            messages += [user(f"{turn}?"), call, RESULT, assistant(f"{turn}.")]
        encoder.encode(parse_record({"messages": messages}))
        return len(rendered)

    renderings(1)  # The template is probed once.
    assert renderings(200) == renderings(2)


def test_a_plain_completion_is_labelled_with_its_eos():
    tokenizer = save_form(Form(None, "</s>"))
    tokenize({"text": "Plain."}, {"prompt": "The sky is", "completion": " blue."})
    assert examples_of()[1] == tokenizer.encode("The sky is blue.</s>")
    assert labels_of(tokenizer) == [["<s>Plain.</s>"], [" blue.</s>"]]
    assert "no chat template" in tokenize([user("a"), assistant("b")], status=2)
    assert '"label" is false' in tokenize(
        {"prompt": "a", "completion": "b", "label": False}, status=2
    )


def test_a_pair_of_strings_is_two_examples():
    tokenizer = save_form(Form(None, "</s>"))
    tokenize(
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green.</s>"},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    )
    wanted = [tokenizer.encode(f"The sky is {colour}.</s>") for colour in ("blue", "green")]
    assert examples_of() == wanted * 2
    assert labels_of(tokenizer) == [[" blue.</s>"], [" green.</s>"]] * 2
    assert info_of() == {
        "kind": "pairs",
        "tokens": 2 * sum(map(len, wanted)),
        "examples": 4,
        "longest": sum(map(len, wanted)),
        "end_of_turn_ids": [tokenizer.eos_token_id],
        "example": "The sky is« blue.</s>»",
    }


def test_a_pair_of_chats_labels_only_the_answers():
    tokenizer = save_form("gemma")
    prompt = [user("Hi"), assistant("Hello"), user("Sky?")]
    good, bad = [assistant("Blue")], [assistant("Green")]
    records = [
        {"prompt": prompt, "chosen": good, "rejected": bad},
        {"prompt": prompt, "chosen": "Blue", "rejected": "Green"},
        {"chosen": prompt + good, "rejected": prompt + bad},
        {"prompt": "Sky?", "chosen": prompt + good, "rejected": prompt + bad, "messages": prompt},
        {"prompt": prompt, "chosen": prompt + good, "rejected": prompt + bad},
        {"conversations": prompt, "chosen": good[0], "rejected": bad[0]},
        {
            "instruction": "Sky?",
            "history": [["Hi", "Hello"]],
            "chosen": "Blue",
            "rejected": "Green",
        },
    ]
    tokenize(*records)
    wanted = [ids_by_transformers(tokenizer, prompt + answer) for answer in (good, bad)]
    assert examples_of() == wanted * len(records)
    assert labels_of(tokenizer) == [["Blue<end_of_turn>"], ["Green<end_of_turn>"]] * len(records)


def test_pairs_stand_alone_and_whole():
    save_form("qwen3")
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    said = tokenize({"text": "a"}, pair, status=2)
    assert "in.jsonl:2 is a preference pair, but in.jsonl:1 is not" in said
    assert 'in.jsonl:1: The pair has no "rejected"' in tokenize(pair | {"rejected": None}, status=2)
    assert 'no "prompt"' in tokenize(pair | {"prompt": None}, status=2)
    turns = [assistant("b", thinking="t"), user("c"), assistant("d")]
    assert "cannot be two examples" in tokenize(pair | {"chosen": turns}, status=2)


def test_the_example_is_one_short_line():
    save_form("qwen2.5")
    said = tokenize([user("Hi\x1b"), assistant("Hello")])
    example = "<|im_start|>user\\nHi\\x1b<|im_end|>\\n<|im_start|>assistant\\n«Hello<|im_end|>»\\n"
    assert info_of()["example"] == example and example in said
    tokenize([user("a\n" * 5000), assistant("b" * 5000)] * 30)
    example = info_of()["example"]
    assert len(example) <= 400 and "assistant\\n«bbb" in example and "bbb<|im_end|>»" in example


def test_gpt2_learns_to_stop_under_a_template_of_plain_text(gpt2):
    template = (
        "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    Path("own.jinja").write_text(template)
    messages = [user("Hi <|endoftext|>"), assistant("Hello"), user("Sky?"), assistant("  Blue")]
    tokenize(
        messages, {"text": "Plain."}, flags=[f"--tokenizer={gpt2}", "--chat_template=own.jinja"]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert examples_of()[0] == [*tokenizer.encode(text, split_special_tokens=True), 50256]
    assert labels_of(tokenizer) == [[" Hello", "   Blue\n<|endoftext|>"], ["Plain.<|endoftext|>"]]
    assert (info_of()["chat_template"], info_of()["end_of_turn_ids"]) == (template, [50256])

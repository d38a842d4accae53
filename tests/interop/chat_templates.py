"""Small chat templates with the forms of well-known models' own, and tokenizers to go with them.

Each keeps the habits that make its model's template hard to label, and little else. The module also
puts tools/tokenizing on the path, to run the tool within the test's process.
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from pathlib import Path

import numpy as np
import tokenizers
import transformers
from programs import RUNFILES

HELPERS = (RUNFILES / "tools/tokenize").resolve().parent
sys.path.append(str(HELPERS))


@dataclass(frozen=True)
class Form:
    template: str | None
    eos: str
    special: str = ""  # Tokens, apart from EOS.
    added: str = ""  # Added tokens that are not marked as special.


def chatml(assistant):
    """Roles that it does not know are left out, and tools' results are a turn of the user."""
    return (
        "{% if tools %}<|im_start|>system\nCall these within <tool_call></tool_call>: "
        "{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% set asked = namespace(at=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}"
        "{% endfor %}"
        "{% for m in messages %}"
        "{% if m.role in ('system', 'user') %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% elif m.role == 'tool' %}"
        "<|im_start|>user\n<tool_response>{{ m.content }}</tool_response><|im_end|>\n"
        "{% elif m.role == 'assistant' %}<|im_start|>assistant\n"
        + assistant
        + "{% for c in m.tool_calls or [] %}"
        "<tool_call>{{ c.function.name }} {{ c.function.arguments | tojson }}</tool_call>"
        "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )


QWEN_TOKENS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"

FORMS = {
    "qwen2.5": Form(
        chatml("{{ m.content }}"), "<|im_end|>", "<|im_start|> <|endoftext|>", QWEN_TOKENS
    ),
    # Reasoning shows only after the last question, and the last turn has it even if it is empty.
    "qwen3": Form(
        chatml(
            "{% set inline, _, said = m.content.rpartition('</think>') %}"
            "{% set thought = m.reasoning_content or inline.split('<think>')[-1] %}"
            "{% if loop.index > asked.at and (thought or loop.last) %}"
            "<think>{{ thought | trim }}</think>{% endif %}{{ said.lstrip('\n') }}"
        ),
        "<|im_end|>",
        "<|im_start|>",
        QWEN_TOKENS,
    ),
    # Content is trimmed, the tools join the first question, a turn has one call and then no
    # content, and results go through tojson.
    "llama3.1": Form(
        "{{ bos_token }}{% for m in messages %}"
        "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
        "{% if tools and m.role == 'user' and loop.index <= 2 %}{{ tools | tojson }}{% endif %}"
        "{% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
        "{{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}"
        "{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n"
        "{% endif %}",
        "<|eot_id|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
    ),
    # There is no generation prompt. The tools move to the last question, which is found by
    # comparing messages, and the system message shows only while that question is unanswered.
    "mistral": Form(
        "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{% if tools and m == last %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
        "{% endif %}[INST] {% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}"
        "[/TOOL_RESULTS]{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}"
        "{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
        "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        "</s>",
        "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] "
        "[/TOOL_RESULTS]",
    ),
    # The roles' tokens are not special. Reasoning is cut from every turn, though the generation
    # prompt opens it. Calls need a null content and arguments as a string, and tools never show.
    "deepseek": Form(
        "{{ bos_token }}{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{{ m.content }}"
        "{% elif m.role == 'tool' %}<｜output｜>{{ m.content }}<｜outputs▁end｜>"
        "{% elif m.role == 'assistant' %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<｜Assistant｜>{% endif %}"
        "{% if m.content is none %}{% for c in m.tool_calls %}"
        "{{ '<｜call｜>' + c.function.name + ' ' + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content.split('</think>') | last }}{% endif %}{{ eos_token }}"
        "{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<｜Assistant｜><think>\n"
        "{% endif %}",
        "<｜end▁of▁sentence｜>",
        added="<｜User｜> <｜Assistant｜> <｜call｜> <｜output｜> <｜outputs▁end｜> "
        "<think> </think>",
    ),
    # The assistant is "model", the system message joins the first question, roles must alternate,
    # and a turn does not end with EOS.
    "gemma": Form(
        "{{ bos_token }}{% set skipped = (messages[0].role == 'system') | int %}"
        "{% for m in messages[skipped:] %}{% if (m.role == 'user') != loop.index is odd %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{% if loop.first and skipped %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        "<eos>",
        "<start_of_turn> <end_of_turn>",
        "<b> </b>",
    ),
    # It prints the date. Reasoning is "thinking", a message of its own that shows until the next
    # answer. Three tokens end turns, only a first call shows, and a result repeats its name.
    "gpt-oss": Form(
        "<|start|>system<|message|>Today is {{ strftime_now('%Y-%m-%d') }}. "
        "{{ tools | tojson if tools }}<|end|>"
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') "
        "| rejectattr('tool_calls') | list %}"
        "{% set thought = m.thinking or (m.tool_calls and m.content) %}"
        "{% if thought and not later %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}"
        "<|start|>assistant{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}"
        "<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}"
        "{% elif m.role == 'tool' %}<|start|>{{ loop.previtem.tool_calls[0].function.name }}"
        "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
        "{% else %}<|start|>{{ 'developer' if m.role == 'system' else m.role }}"
        "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|return|>",
        "<|start|> <|message|> <|channel|> <|end|> <|call|>",
    ),
}


def save_form(form, folder="model"):
    """A tokenizer with a token for each byte. `form` is a Form, or the name of one."""
    form = FORMS.get(form, form)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", form.eos, *form.special.split()])
    backend.add_tokens(form.added.split())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=form.eos, chat_template=form.template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def run_tool(*arguments, status=0):
    """As programs.tokenize, without starting Python again. It writes out.npy."""
    words = ["--tokenizer=model", "--out=out.npy", "--overwrite", *arguments]
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as error:
        ended = import_module("main").main(words)
    assert ended == status, out.getvalue() + error.getvalue()
    return error.getvalue().splitlines()[-1] if status else out.getvalue()


def examples_of(name="out", companion=""):
    starts = np.load(f"{name}.starts.npy")
    return [part.tolist() for part in np.split(np.load(f"{name}{companion}.npy"), starts[1:-1])]


def info_of(name="out"):
    return json.loads(Path(f"{name}.info.json").read_text())


def labels_of(tokenizer, name="out"):
    """For each example, the text of each run of labelled tokens."""
    return [
        [
            tokenizer.decode([token for token, _ in run])
            for is_labelled, run in groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
            if is_labelled
        ]
        for ids, mask in zip(examples_of(name), examples_of(name, ".mask"), strict=True)
    ]

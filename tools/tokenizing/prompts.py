"""Encodes prompts for generation, and decodes what was generated."""

import os
from pathlib import Path

from errors import BadInput
from messages import Message
from records import Chat
from template import ChatTemplate
from tokenizer_files import load_tokenizer


def encode_prompts(
    folder: Path, prompts: list[str], chat: bool
) -> tuple[list[list[int]], list[int]]:
    """Each prompt's ids, and the ids at which to stop."""
    for prompt in prompts:
        try:
            prompt.encode()
        except UnicodeError as error:
            raise BadInput("A prompt is not text in UTF-8.") from error
    tokenizer = load_tokenizer(folder)
    stops = [tokenizer.eos_token] if tokenizer.eos_token else []
    if chat:
        if not tokenizer.chat_template:
            raise BadInput(
                "The model's tokenizer has no chat template, so a prompt cannot be a chat.",
                "Give it as plain text, or tune the model with --chat_template.",
            )
        template = ChatTemplate(tokenizer)
        prompts = [template.render(Chat([Message("user", prompt)]), True) for prompt in prompts]
        stops += sorted(template.end_tokens - set(stops))
    ids = [tokenizer.encode(prompt, add_special_tokens=not chat) for prompt in prompts]
    return ids, tokenizer.convert_tokens_to_ids(stops)


def decode_continuations(
    folder: Path, prompts: list[list[int]], continuations: list[list[int]]
) -> list[str]:
    """The text that each adds to its prompt. Decoded alone, it could lose a leading space."""
    backend = load_tokenizer(folder).backend_tokenizer
    texts = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        before = backend.decode(prompt, skip_special_tokens=False)
        whole = backend.decode(prompt + continuation, skip_special_tokens=False)
        texts.append(whole[len(os.path.commonprefix([before, whole])) :])
    return texts

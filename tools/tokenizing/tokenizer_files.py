"""Loads a model's tokenizer, and says which of a folder's files it is made from."""

import fnmatch
import json
from pathlib import Path
from typing import Any

from errors import BadInput

TOKENIZER_PATTERNS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
)
TEMPLATE_PATTERNS = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """A "*" stays within a folder."""
    return any(
        name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
    )


def read_object(path: Path) -> dict[str, Any]:
    """A file that is not there is empty."""
    try:
        value = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {error}.") from error
    if not isinstance(value, dict):
        raise BadInput(f"{path} must hold a JSON object.")
    return value


def implied_by_model(folder: Path) -> dict[str, Any]:
    """What config.json decides because the tokenizer's own files do not, as with GPT-2."""
    if (folder / "tokenizer.json").exists() and any(
        read_object(folder / name).get("eos_token")
        for name in ("tokenizer_config.json", "special_tokens_map.json")
    ):
        return {}
    config = read_object(folder / "config.json")
    implied = {"model_type": config.get("model_type")}
    for name in ("bos_token", "eos_token"):
        ids = config.get(f"{name}_id")
        implied[name] = ids[0] if isinstance(ids, list) and ids else ids
    return implied


def load_folder(folder: Path) -> Any:
    import transformers

    options = {"local_files_only": True, "trust_remote_code": False}
    # AutoTokenizer goes by the class that the folder names, which may tokenize otherwise.
    as_published = (folder / "tokenizer.json").exists()
    kind = transformers.PreTrainedTokenizerFast if as_published else transformers.AutoTokenizer
    tokenizer = kind.from_pretrained(folder, **options)
    implied = implied_by_model(folder)
    for name in ("bos_token", "eos_token"):
        token = implied.get(name)
        if getattr(tokenizer, name) is None and token in tokenizer.added_tokens_decoder:
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token))
    if not tokenizer.chat_template:
        tokenizer.chat_template = read_object(folder / "chat_template.json").get("chat_template")
    return tokenizer


def load_tokenizer(path: Path) -> Any:
    """`path` is a model's folder or a tokenizer.json. No code of the model's is run."""
    if not path.exists():
        raise BadInput(f"There is no {path}.")
    vocabularies = ("tokenizer.json", "vocab.*", "tekken.json", "*.model", "*.tiktoken")
    if path.is_dir() and not any(matches(file.name, vocabularies) for file in path.iterdir()):
        raise BadInput(f"{path} has no tokenizer.json.", "Put the model's tokenizer beside it.")
    import transformers  # It takes seconds, which a mistake in the flags should not wait for.

    try:
        if path.is_dir() or path.name == "tokenizer.json":
            tokenizer = load_folder(path if path.is_dir() else path.parent)
        else:
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    except BadInput:
        raise
    except Exception as error:  # tokenizers raises nothing more exact.
        raise BadInput(f"Cannot load the tokenizer.json: {error}") from error
    return tokenizer

"""Turns documents into ids, with the model's tokenizer.json."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chat import render_chat
from documents import BadInput, Chat, Document, Text


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    mask: list[bool] | None  # Whether each is to be predicted. None means all.
    is_last: bool = True  # Of the pieces of its document.


def load_tokenizer(path: Path) -> Any:
    if not path.exists():
        raise BadInput(f"There is no {path}. To get a model from the Hub, use //tools:hf.")
    import transformers  # It takes seconds, which a mistake in the flags should not wait for.

    folder = path if path.is_dir() else path.parent
    try:
        if (folder / "tokenizer_config.json").exists() and (
            path.is_dir() or path.name == "tokenizer.json"
        ):
            # AutoTokenizer goes by the class that the folder names, which may tokenize otherwise.
            as_published = (folder / "tokenizer.json").exists()
            kind = (
                transformers.PreTrainedTokenizerFast if as_published else transformers.AutoTokenizer
            )
            return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        return transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(path / "tokenizer.json" if path.is_dir() else path)
        )
    except Exception as error:  # tokenizers raises nothing more exact.
        raise BadInput(f"Cannot load a tokenizer.json from {path}: {error}") from error


class Encoder:
    def __init__(self, path: Path, eos: str | None, chat_template: str | None) -> None:
        self._tokenizer = load_tokenizer(path)
        if chat_template is not None:
            self._tokenizer.chat_template = chat_template
        vocabulary = self._tokenizer.get_vocab()
        self._eos_text = eos or self._tokenizer.eos_token
        if self._eos_text is None:
            raise BadInput(f"{path} names no token that ends a document. Give one with --eos.")
        if self._eos_text not in vocabulary:
            raise BadInput(f"{self._eos_text} is no token of {path}, so it cannot end a document.")
        self._eos: int = vocabulary[self._eos_text]
        self.largest_id: int = max(vocabulary.values())
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        # What the tokenizer itself puts before a text, such as BOS.
        probe = self._backend.encode("a")
        self._opening: list[int] = (
            probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        )

    def encode(self, documents: Sequence[Document]) -> Iterator[Encoded]:
        """An empty document gives nothing."""
        rendered = [
            render_chat(self._tokenizer, document)
            if isinstance(document, Chat)
            else (document.before + document.text, [])
            for document in documents
        ]
        encodings = self._backend.encode_batch(
            [text for text, _ in rendered], add_special_tokens=False
        )
        for document, (text, spans), encoding in zip(documents, rendered, encodings, strict=True):
            if isinstance(document, Text):
                if text:
                    yield self._of_text(document, encoding.ids)
                continue
            ids = encoding.ids
            said = bytearray(len(text) + 1)
            for begin, end in spans:
                said[begin:end] = b"\1" * (end - begin)
            mask = [1 in said[first : max(last, first + 1)] for first, last in encoding.offsets]
            if not text.rstrip().endswith(self._eos_text):
                # It is the assistant's to say only if nothing else has ended its turn.
                ids, mask = [*ids, self._eos], [*mask, mask[-1]]
            yield Encoded(ids, mask)

    def _of_text(self, piece: Text, ids: list[int]) -> Encoded:
        if piece.before:
            # With the text before it, a tokenizer does not take the piece for a beginning.
            before = self._backend.encode(piece.before, add_special_tokens=False).ids
            if ids[: len(before)] == before:
                ids = ids[len(before) :]
            else:  # A token spans the cut, and dropping it would lose text.
                ids = self._backend.encode(piece.text, add_special_tokens=False).ids
        elif ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        if piece.is_last and ids[-1:] != [self._eos]:
            ids = [*ids, self._eos]
        return Encoded(ids, None, piece.is_last)

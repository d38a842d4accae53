"""Turns documents into ids and labels, with the model's tokenizer."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from pathlib import Path

from chat import Segment, render_chat
from control_tokens import ESCAPES, ControlTokens
from errors import BadInput
from readers import Piece
from records import Chat, Completion, Document, Pair, Text
from template import ChatTemplate
from tokenizer_files import load_tokenizer


@dataclass(frozen=True)
class Encoded:
    """One example."""

    ids: list[int]
    mask: bytearray | None = None  # 1 for each token that is a target. None means all.
    segments: list[Segment] = field(default_factory=list)  # Its text, if it has a mask.
    end_of_turn_ids: set[int] = field(default_factory=set)


class Encoder:
    def __init__(self, path: Path, eos: str = "", chat_template: str = "") -> None:
        self._tokenizer = load_tokenizer(path)
        if chat_template:
            self._tokenizer.chat_template = chat_template
        self._vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self._eos_text: str = eos or self._tokenizer.eos_token
        if self._eos_text is None:
            raise BadInput(f"{path} names no token that ends a document.", "Give one with --eos.")
        if self._eos_text not in self._vocabulary:
            raise BadInput(f"{self._eos_text} is no token of {path}, so it cannot end a document.")
        self.eos = self._vocabulary[self._eos_text]
        bos = self._tokenizer.bos_token_id
        self.bos_or_eos: int = self.eos if bos is None else bos
        self.largest_id = max(self._vocabulary.values())
        self._added = set(self._tokenizer.added_tokens_decoder)
        self._backend = self._tokenizer.backend_tokenizer
        # What the tokenizer itself puts before a text, such as BOS.
        probe = self._backend.encode("a")
        self.opening: list[int] = (
            probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        )
        self._backend.post_processor = None  # It would trim the spaces off the tokens' offsets.

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizer.chat_template:
            raise BadInput(
                "This is a chat, but the tokenizer has no chat template.",
                "Give one with --chat_template.",
            )
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self._template, self._eos_text)

    def encode(self, document: Document) -> list[Encoded]:
        """An empty text gives no example, a pair two, and a chat one or more."""
        if isinstance(document, Text):
            return [self._of_text(document.text)] if document.text else []
        if isinstance(document, Completion):
            return [self._of_completion(document)]
        if isinstance(document, Pair):
            return [self._of_answer(document.chosen), self._of_answer(document.rejected)]
        return self._of_chat(document, ends_with_eos=True)

    def encode_piece(self, piece: Piece) -> list[int]:
        """Its ids, as far as possible those that it has within the whole text."""
        if piece.before:
            # With the text before it, a tokenizer does not take the piece for a beginning.
            ids, before = (
                self.encode_bare(piece.before + piece.text),
                self.encode_bare(piece.before),
            )
            if ids[: len(before)] == before:  # Or a token spans the cut, and must not be dropped.
                return ids[len(before) :]
        return self.encode_bare(piece.text)

    def encode_bare(self, text: str) -> list[int]:
        """With neither BOS nor EOS."""
        text.encode()  # Half of a surrogate pair fails more clearly here than in the tokenizer.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _missing_opening(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self.opening)] == self.opening else self.opening

    def encode_prompt(self, text: str) -> list[int]:
        """With BOS if the tokenizer adds one, and no EOS."""
        ids = self.encode_bare(text)
        return self._missing_opening(ids) + ids

    def _of_text(self, text: str) -> Encoded:
        ids = self.encode_bare(text)
        return Encoded(self._missing_opening(ids) + ids + [self.eos] * (ids[-1:] != [self.eos]))

    def _label(
        self, segments: list[Segment], is_escaped: bool = False
    ) -> tuple[list[int], bytearray]:
        """Tokenizes the segments as one text. A token is labelled if any of its characters is."""
        if is_escaped:
            segments = [Segment(self._control.rename(text), label) for text, label in segments]
        whole = "".join(segment.text for segment in segments)
        whole.encode()  # As in `encode_bare`.
        if is_escaped:
            ids, offsets = self._control.encode_renamed(whole)
        else:
            encoding = self._backend.encode(whole, add_special_tokens=False)
            ids, offsets = encoding.ids, encoding.offsets
        mask, end = bytearray(len(ids)), 0
        for text, is_labelled in segments:
            begin, end = end, end + len(text)
            if is_labelled and text:
                first = bisect_right(offsets, begin, key=itemgetter(1))
                last = bisect_left(offsets, end, key=itemgetter(0))
                if first < last and ids[first] in self._added:
                    # The prompt's last token may swallow the spaces that follow it.
                    start, stop = offsets[first]
                    first += bool(whole[start:begin].strip() and whole[begin:stop].isspace())
                mask[first:last] = b"\1" * (last - first)
        return ids, mask

    def _of_completion(self, completion: Completion) -> Encoded:
        segments = [Segment(completion.prompt, False), Segment(completion.answer, True)]
        ids, mask = self._label(segments)
        if not completion.answer.endswith(self._eos_text):
            ids, mask = [*ids, self.eos], mask + b"\1"
            segments.append(Segment(self._eos_text, True))
        opening = self._missing_opening(ids)
        return Encoded(opening + ids, bytearray(len(opening)) + mask, segments, {self.eos})

    def _of_chat(self, chat: Chat, ends_with_eos: bool) -> list[Encoded]:
        encoded = []
        for example in render_chat(self._template, self._control.escape(chat)):
            segments = list(example.segments)
            whole = "".join(segment.text for segment in segments)
            is_escaped = ESCAPES.prefix in whole
            ids, mask = self._label(segments, is_escaped)
            if is_escaped:
                segments = [Segment(self._control.restore(text), label) for text, label in segments]
            ends = {self._vocabulary[token] for token in example.end_tokens}
            if ends_with_eos and not whole.rstrip().endswith(self._eos_text):
                # It is the assistant's to say only if no other token has ended its turn.
                ids.append(self.eos)
                mask.append(example.is_open)
                segments.append(Segment(self._eos_text, example.is_open))
                if example.is_open:
                    ends.add(self.eos)
            if 1 not in mask:
                raise BadInput(
                    "The assistant says nothing, and the chat template ends no turn.",
                    "Add the answer, or take the record out.",
                )
            encoded.append(Encoded(ids, mask, segments, ends))
        return encoded

    def _of_answer(self, answer: Completion | Chat) -> Encoded:
        """One half of a pair. As in TRL, a chat has only the tokens that its template writes."""
        if isinstance(answer, Completion):
            return self._of_completion(answer)
        examples = self._of_chat(answer, ends_with_eos=False)
        if len(examples) > 1:
            raise BadInput(
                "The chat template hides the reasoning of an earlier turn of the answer, so the "
                "pair cannot be two examples.",
                'Move all but the last turn to "prompt", or give another template with '
                "--chat_template.",
            )
        return examples[0]

"""Turns a corpus into supervised examples: a description and retrieved references, and then the code."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from rollout.chat import Chat
from rollout.corpus.retrieval import Retriever
from rollout.corpus.store import Piece
from rollout.warmup import Example
from rollout.wording import fenced, pretraining_prompt


def split_by_file(pieces: Sequence[Piece], count: int) -> tuple[list[Piece], list[Piece]]:
    """The pieces to train on and retrieve, and up to `count` of code to validate on, from other files.

    A file's functions are often near copies of each other, so a file is on one side only. Validation takes the files
    of a tenth of the code at most, or else the one that has the least.
    """
    code = defaultdict(list)
    for piece in pieces:
        if piece.kind == "code":
            code[piece.file].append(piece)
    if len(code) < 2:
        raise ValueError("pre-training needs code from two files or more, to validate on one: add to the corpus")
    allowance = sum(map(len, code.values())) // 10
    held: list[Piece] = []
    for functions in sorted(code.values(), key=lambda functions: hashlib.sha256(functions[0].digest.encode()).digest()):
        if len(held) < count and len(held) + len(functions) <= allowance:
            held += functions
    held = held or min(code.values(), key=len)
    files = {piece.file for piece in held}
    return [piece for piece in pieces if piece.file not in files], sorted(held, key=lambda piece: piece.digest)[:count]


class PretrainingText:
    """Every rank makes the same examples from the same corpus, and a step's depend only on its number."""

    def __init__(
        self, pieces: Sequence[Piece], chat: Chat, *, context_tokens: int, references: int, validation: int, seed: int
    ) -> None:
        training, held = split_by_file(pieces, validation)
        self._chat, self._context_tokens, self._references = chat, context_tokens, references
        self._retriever = Retriever(training) if references else None
        code = [piece for piece in training if piece.kind == "code"]
        self._code = self._fitting(code)
        self._order = lru_cache(2)(lambda epoch: random.Random(f"{seed}/{epoch}").sample(self._code, len(self._code)))
        self.validation = [self._example(piece) for piece in self._fitting(held)]
        self.summary = {
            "digest": hashlib.sha256(repr([(p.digest, p.description) for p in pieces]).encode()).hexdigest()[:16],
            "training": len(self._code),
            "described": sum(piece.description is not None for piece in self._code),
            "validation": len(self.validation),
            "too_long": len(code) + len(held) - len(self._code) - len(self.validation),
        }

    def batch(self, step: int, size: int) -> list[Example]:
        places = (divmod(position, len(self._code)) for position in range(step * size, (step + 1) * size))
        return [self._example(self._order(epoch)[place]) for epoch, place in places]

    def _fitting(self, pieces: Sequence[Piece]) -> list[Piece]:
        """A function is never cut short."""
        if kept := [piece for piece in pieces if self._with_references(piece, ())]:
            return kept
        raise ValueError(
            f"the corpus's functions do not fit {self._context_tokens} tokens: raise policy.context_tokens"
        )

    def _example(self, piece: Piece) -> Example:
        query = f"{piece.name} {piece.description or ''}"
        found = self._retriever.search(query, self._references, [piece.text]) if self._retriever else []
        return next(filter(None, (self._with_references(piece, found[:n]) for n in range(len(found), -1, -1))))

    def _with_references(self, piece: Piece, references: Sequence[Piece]) -> Example | None:
        prompt = self._chat.encode_prompt(pretraining_prompt(piece, references))
        (answer,) = self._chat.encode_answers([fenced(piece.text)])
        return Example(prompt, answer) if len(prompt) + len(answer) <= self._context_tokens else None

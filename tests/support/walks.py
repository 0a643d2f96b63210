"""Drives the engine's own matcher with the tokenizer of the tiny model."""

import random
import time

import pytest

from hotloop.core.json_config import Folder
from hotloop.structured_output.lark import json_of
from hotloop.structured_output.matcher import GrammarBackend
from hotloop.structured_output.strict import enforceable

from support.formats import SIZE, write_model
from support.grammars import END
from support.tool_formats import QWEN_XML


class Walker:
    def __init__(self, folder):
        self.backend = GrammarBackend(Folder(folder), SIZE, SIZE, [END])
        pieces = [self.backend.tokenizer.decode_bytes([token]) for token in range(SIZE)]
        self._marks = {END, *(token for token, piece in enumerate(pieces) if not piece.strip(b'",]}@.:/'))}
        self._few = {token for token, piece in enumerate(pieces) if not piece.strip(b"ab01[{")}

    def masks(self, matcher, tokens, drafts=()):
        """Returns the allowed tokens after `tokens`, and after each draft."""
        while not matcher.prepare(tokens, 0, list(drafts), 0):
            time.sleep(1e-4)
        masks = (int.from_bytes(matcher.collect(n, time.monotonic() + 60), "little") for n in range(len(drafts) + 1))
        return [[token for token in range(SIZE) if mask >> token & 1] for mask in masks]

    def accepts(self, grammar, text):
        matcher, tokens = (
            self.backend.matcher(grammar, None),
            self.backend.tokenizer.tokenize_str(text, parse_special=True),
        )
        return all(token in self.masks(matcher, tokens[:n])[0] for n, token in enumerate([*tokens, END]))

    def walks(self, grammar, count, limit=600):
        """Yields the texts of the walks that finish. They lean to few characters, so that items often repeat."""
        for seed in range(count):
            matcher, tokens, chooser = self.backend.matcher(grammar, None), [], random.Random(seed)
            while len(tokens) < limit and END not in tokens[-1:]:
                (allowed,) = self.masks(matcher, tokens)
                assert allowed, (matcher.error, self.backend.tokenizer.decode_str(tokens))
                liked = chooser.choice([self._marks, self._marks, self._few, self._few, allowed])
                tokens.append(chooser.choice([token for token in allowed if token in liked] or allowed))
            if tokens[-1] == END:
                yield self.backend.tokenizer.decode_str(tokens[:-1])


@pytest.fixture(scope="module", name="walker")
def walker_fixture(tmp_path_factory):
    return Walker(write_model(tmp_path_factory.mktemp("model"), QWEN_XML))


def grammar_of(schema):
    return "start: " + json_of(enforceable(schema, "format"), lenient=False)

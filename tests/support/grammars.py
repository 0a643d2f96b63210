"""Walks through a grammar, token by token."""

import pytest
from llguidance import LLMatcher

from hotloop.chat.grammar import Constraint
from hotloop.chat.parser import ParserConfig
from hotloop.chat.tools import Tool
from hotloop.core.json_config import Folder
from hotloop.structured_output.matcher import GrammarBackend

from support.formats import SIZE, TEMPLATES, special_tokens, write_model
from support.tool_formats import DEEPSEEK_V3, DEEPSEEK_V31, GLM45, GLM47, KIMI, LFM2, MUSE, NEMOTRON, PHI, PYTHONIC

END = 2
SHORT = {"type": "string", "maxLength": 3}


def one(schema, **more):
    return {"properties": {"a": schema}, "required": ["a"], **more}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    formats = *TEMPLATES, PHI, PYTHONIC, DEEPSEEK_V3, DEEPSEEK_V31, KIMI, GLM45, GLM47, LFM2, MUSE, NEMOTRON
    folders = {format: Folder(write_model(tmp_path_factory.mktemp("model"), format, "unused")) for format in formats}
    return {format: GrammarBackend(folder, SIZE, SIZE, [END]).tokenizer for format, folder in folders.items()}


def constraint(format, schema, strict=True, must_call=True, shape=None, **options):
    options = {"in_header": format.reasoning_format.headed, "parallel": False, "structured": bool(shape)} | options
    tool = Tool("f", None, schema, strict)
    config = ParserConfig(
        format=format, schemas={"f": tool.schema}, guided=True, reasoning_format=format.reasoning_format, **options
    )
    return Constraint(config, shape, [tool], must_call, None)


def matcher_of(made, tokenizers):
    matcher = LLMatcher(tokenizers[made.config.format], made.grammar(special_tokens(made.config.format)), log_level=0)
    assert not matcher.get_error()
    return matcher


def allows(made, tokenizers, text):
    matcher, format = matcher_of(made, tokenizers), made.config.format
    tokens = tokenizers[format].tokenize_str(text, parse_special=True)
    fits = all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)
    return fits and matcher.is_accepting()


def wander(matcher, tokenizer, chooser):
    """Leans to punctuation and markers, which are what end things and what break them."""
    tokens = []
    while not tokens or tokens[-1] != END:
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), (matcher.get_error(), tokenizer.decode_str(tokens))
        allowed = [token for token in range(SIZE) if mask[token]]
        likely = [t for t in allowed if t == END or t >= 347 or chr(t - 56 if t > 56 else 0) in '<>/\n"]},)']
        tokens.append(chooser.choice(likely if likely and chooser.random() < 0.5 else allowed))
        matcher.consume_token(tokens[-1])
    return tokenizer.decode_str(tokens[:-1])

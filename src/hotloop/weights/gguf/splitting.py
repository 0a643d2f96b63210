"""Builds the normaliser, pre-tokenizer and decoder of a tokenizer.json. A GGUF file only names them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig

Json = dict[str, Any]
SPACE = "▁"  # as SentencePiece writes it
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_CHARSMAP = "tokenizer.ggml.precompiled_charsmap"


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _to_bytes(split_like_gpt2: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": split_like_gpt2}


def _digits(one_by_one: bool) -> Json:
    return {"type": "Digits", "individual_digits": one_by_one}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


_BYTES, _GPT2 = _to_bytes(False), _to_bytes(True)
_PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # digits in threes, counted from a number's end
_LINE_END, _CJK = _split("[\r\n]"), _split("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")


def _words(number: str, letters: str = r"\p{L}") -> tuple[Json, ...]:
    return _split(rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"), _BYTES


def _by_case(ending: str, but: str = "") -> str:
    """Returns a pattern for words that end where a capital follows a small letter. `but` narrows their letters."""
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased_words(number: str, ending: str = "") -> tuple[Json, ...]:
    return _split(rf"{_by_case(ending)}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"), _BYTES


@dataclass(frozen=True)
class Splitting:
    """Describes how a byte-level tokenizer splits text into words before it applies its merges."""

    steps: tuple[Json, ...]
    composes: bool = False  # to Unicode's NFC, unless the file says otherwise
    ignore_merges: bool = False  # for a word that is a piece as it stands
    adds_bos: bool = False  # unless the file says otherwise

    def stages(self) -> Json:
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": self.steps}, "decoder": _GPT2}


# DeepSeek's words are of the letters that have a case, less small Armenian and Georgian ones and some rare blocks.
_LEFT_OUT = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
_LEFT_OUT += "\U00010570-\U000105bc\U00016e40-\U0001dfff"
_DEEPSEEK_LLM = (
    _split(rf"\s?(?:(?![{_LEFT_OUT}])[\p{{Lu}}\p{{Ll}}\p{{Lt}}])+"),
    _split("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
    _split(r"\s+$"),
)
_DEEPSEEK_CODER = _split(r"\s?\p{L}+"), _split(r"\s?\p{P}+")
_DEEPSEEK_V3 = (
    _split(r"\p{N}{1,3}"),
    _split("[\u4e00-\u9fa5\u3040-\u30ff]+"),
    _split(r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS),
)
_KIMI_WORDS = _by_case(f"{_CONTRACTION}?", but=r"&&[^\p{Han}]")
_KIMI = _split(rf"\p{{Han}}+|{_KIMI_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}")
_FAMILIES = {
    ("gpt-2", "phi-2", "roberta-bpe"): Splitting((_GPT2,)),
    ("mpt", "olmo", "modern-bert"): Splitting((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact"): Splitting((_digits(True), _GPT2)),
    ("command-r",): Splitting((_digits(True), _GPT2), composes=True),
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): Splitting(_words(r"\p{N}{1,3}"), ignore_merges=True, adds_bos=True),
    ("smaug-bpe", "glm4"): Splitting(_words(r"\p{N}{1,3}"), ignore_merges=True),  # as Llama 3's, without a BOS
    ("dbrx",): Splitting(_words(r"\p{N}{1,3}")),
    ("qwen2", "deepseek-r1-qwen"): Splitting(_words(r"\p{N}"), composes=True),
    ("qwen35",): Splitting(_words(r"\p{N}", letters=r"\p{L}\p{M}"), composes=True),
    ("tekken", "pixtral"): Splitting(_cased_words(r"\p{N}"), ignore_merges=True, adds_bos=True),
    ("tekken-num3",): Splitting(_cased_words(_THOUSANDS), ignore_merges=True, adds_bos=True),
    ("gpt-4o",): Splitting(_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")),
    ("llama4",): Splitting(_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"), ignore_merges=True),
    ("kimi-k2",): Splitting((_KIMI, _BYTES), ignore_merges=True),
    ("falcon",): Splitting((_PUNCTUATION, _GPT2, _digits(False), _split("[0-9][0-9][0-9]"))),
    ("falcon3",): Splitting((_PUNCTUATION, _GPT2, _digits(True))),
    ("deepseek-llm",): Splitting((_LINE_END, *_DEEPSEEK_LLM, _CJK, _digits(True), _BYTES)),
    ("deepseek-v3",): Splitting((*_DEEPSEEK_V3, _BYTES)),
    ("deepseek-coder",): Splitting((_LINE_END, *_DEEPSEEK_CODER, _CJK, _digits(True), _BYTES)),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names}


def byte_level_splitting(metadata: JsonConfig, corrections: Mapping[str, Splitting]) -> Splitting:
    """Returns the splitting that a file names. `corrections` replace some for the file's architecture."""
    name = metadata.get_str("tokenizer.ggml.pre")
    if name not in SPLITTINGS:
        supported = ", ".join(sorted(SPLITTINGS))
        metadata.fail(f"the pre-tokenizer {brief(name, 30)} is not supported; the supported ones are {supported}")
    splitting = corrections.get(name, SPLITTINGS[name])
    # The converter copies this from tokenizer_config.json. It has no effect on a tokenizer that splits in more steps.
    if splitting.steps == (_GPT2,) and metadata.get_bool("tokenizer.ggml.add_space_prefix", False):
        return replace(splitting, steps=(_GPT2 | {"add_prefix_space": True},))
    return splitting


def normalizer(metadata: JsonConfig, composes: bool = False, last: Json | None = None) -> Json | None:
    """Returns the steps that the file asks for, and then `last`. `composes` is the default for NFC."""
    flags = ("NFC", "nfc", composes), ("Lowercase", "lowercase", False)
    kinds = [kind for kind, key, usual in flags if metadata.get_bool(f"tokenizer.ggml.normalizer.{key}", usual)]
    steps = [{"type": kind} for kind in kinds]
    steps += last.get("normalizers", [last]) if last else []
    return {"type": "Sequence", "normalizers": steps} if len(steps) > 1 else next(iter(steps), None)


def _prepend_scheme(metadata: JsonConfig) -> str:
    if (scheme := metadata.get_str(PREPEND_SCHEME, "")) not in ("", "never", "first", "always"):
        metadata.fail(f"{PREPEND_SCHEME} is {brief(scheme)}; supported: never, first, always")
    return scheme


def sentencepiece_stages(metadata: JsonConfig, usual_prefix: bool, after_special_tokens: bool) -> Json:
    """Returns the stages of a SentencePiece tokenizer.

    It may put a space before the text, and before each stretch that follows a special token. The last two arguments say
    whether it does, for a file that does not say so itself.
    """
    scheme = _prepend_scheme(metadata)
    prefix = metadata.get_bool("tokenizer.ggml.add_space_prefix", usual_prefix or bool(scheme)) and scheme != "never"
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    spaces: Json | None = _replace(" ", SPACE)
    metaspace = None
    if prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if after_special_tokens and not scheme:
            spaces = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, spaces]}
        else:
            spaces = None
            metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme or "first", "split": False}
    return {
        "normalizer": normalizer(metadata, last=spaces),
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def wordpiece_stages(metadata: JsonConfig) -> Json:
    """Returns the stages of BERT's tokenizer, which is uncased unless the file says otherwise."""
    lowercase = metadata.get_bool("tokenizer.ggml.normalizer.lowercase", True)
    bert = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": lowercase}
    bert["strip_accents"] = metadata.get_bool("tokenizer.ggml.normalizer.strip_accents", lowercase)
    return {
        "normalizer": normalizer(metadata.replace(**{"tokenizer.ggml.normalizer.lowercase": False}), last=bert),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    }


def unigram_stages(metadata: JsonConfig) -> Json:
    """Returns the stages of a SentencePiece unigram tokenizer, such as XLM-RoBERTa's."""
    prefix = metadata.get_bool("tokenizer.ggml.add_space_prefix", True)
    scheme = (_prepend_scheme(metadata) or "always") if prefix else "never"
    steps = [_precompiled(metadata)] if _CHARSMAP in metadata else []
    splits: list[Json] = [{"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}]
    if metadata.get_bool("tokenizer.ggml.remove_extra_whitespaces", False):
        if scheme == "always":
            splits.insert(0, {"type": "WhitespaceSplit"})
        else:
            steps.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z| (?= )"}, "content": ""})
    return {
        "normalizer": normalizer(metadata, last={"normalizers": steps}),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "decoder": splits[-1],
    }


def _precompiled(metadata: JsonConfig) -> Json:
    """Returns SentencePiece's own normaliser. Its table is the size of a trie, the trie, and the replacements."""
    listed = metadata.values[_CHARSMAP]
    is_bytes = isinstance(listed, list) and set(map(type, listed)) == {int}
    table = bytes(byte & 0xFF for byte in listed) if is_bytes else b""  # Either signed or unsigned bytes are allowed.
    trie_bytes = int.from_bytes(table[:4], "little")
    if not 0 < trie_bytes <= len(table) - 4 or trie_bytes % 1024:  # The trie is made of blocks of that size.
        metadata.fail(f"{_CHARSMAP} is damaged; convert or download the model again")
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}

"""Builds a tokenizer.json from vocab.txt, or from vocab.json and merges.txt, which are all that old checkpoints have.

Those files hold only the pieces. The rest follows from the tokenizer's class in transformers and from its settings.
"""

import json
from typing import Any, NamedTuple

from hotloop.core.errors import CheckpointError, brief
from hotloop.core.json_config import Folder, JsonConfig

Json = dict[str, Any]
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"
_QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
_QWEN_WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


class _Kind(NamedTuple):
    """One of transformers' tokenizer classes."""

    file: str  # This holds its pieces.
    tokens: Json  # These are its special tokens by role, unless the settings name others.
    processor: str = ""  # This stage of the library frames a text. Without one, the settings may add BOS and EOS.
    words: str = ""  # This pattern replaces GPT-2's, and comes with Unicode's NFC.


_BERT = _Kind("vocab.txt", {role: f"[{role.upper()}]" for role in _ROLES[2:]}, "BertProcessing")
_ANGLED = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_MPNET_TOKENS = _ANGLED | {"unk": "[UNK]", "mask": {"content": "<mask>", "lstrip": True}}
_KINDS = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "MPNetTokenizer": _Kind("vocab.txt", _MPNET_TOKENS, "RobertaProcessing"),
    "RobertaTokenizer": _Kind("vocab.json", _ANGLED, "RobertaProcessing"),
    "GPT2Tokenizer": _Kind("vocab.json", dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")),
    "Qwen2Tokenizer": _Kind("vocab.json", dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"), words=_QWEN_WORDS),
}
_BY_MODEL_TYPE = {
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), "BertTokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
}


def built_tokenizer(folder: Folder) -> tuple[str, str] | None:
    """Returns the path of the vocabulary and the text of a tokenizer.json, or None if the folder has no such files."""
    if "vocab.txt" not in folder and "vocab.json" not in folder:
        return None
    settings = folder.document("tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:  # As in transformers, that field makes the older files void.
        settings = settings.replace(**folder.document("special_tokens_map.json", optional=True).values)
    kind = _kind(folder, settings)
    roles = {role: settings.values.get(f"{role}_token") or kind.tokens.get(role) for role in _ROLES}
    special = {role: _token(own, settings, special=True) for role, own in roles.items() if own}
    if kind.file == "vocab.txt":
        stages = _wordpiece(folder, settings, special["unk"]["content"])
    else:
        stages = _byte_level(folder, settings, kind.words)
    ids = dict(stages["model"]["vocab"])
    added = _added_tokens(folder, settings, [*special.values()])
    added = [{"id": ids.setdefault(token["content"], len(ids)), **token} for token in added]
    named = {role: (token["content"], ids[token["content"]]) for role, token in special.items()}
    stages |= {"added_tokens": added, "post_processor": _post_processor(kind, settings, named)}
    return folder.source(kind.file), json.dumps({"version": "1.0", "truncation": None, "padding": None, **stages})


def _kind(folder: Folder, settings: JsonConfig) -> _Kind:
    config = folder.document("config.json", optional=True)
    usual = config.get_str("tokenizer_class", _BY_MODEL_TYPE.get(config.get_str("model_type", ""), ""))
    if (name := settings.get_str("tokenizer_class", usual).removesuffix("Fast")) not in _KINDS:
        problem = f"the tokenizer class {brief(name)} is not supported" if name else "no file names a tokenizer class"
        raise CheckpointError(
            f"{folder.source('tokenizer.json')} is missing, and {problem}; write that file with transformers' "
            "AutoTokenizer and save_pretrained"
        )
    return _KINDS[name]


def _lines(folder: Folder, name: str) -> list[str]:
    """A piece may hold any of the other characters at which `splitlines` would split."""
    return folder.text(name).replace("\r\n", "\n").removesuffix("\n").split("\n")


def _wordpiece(folder: Folder, settings: JsonConfig, unknown: str) -> Json:
    ids = {piece: token for token, piece in enumerate(_lines(folder, "vocab.txt"))}
    if unknown not in ids:
        raise CheckpointError(f"{folder.source('vocab.txt')} lacks {brief(unknown)}; download it again")
    lowercase = settings.get_bool("do_lower_case", True)
    flags = {"lowercase": lowercase, "strip_accents": settings.get_bool("strip_accents", lowercase), "clean_text": True}
    flags["handle_chinese_chars"] = settings.get_bool("tokenize_chinese_chars", True)
    model = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": ids}
    return {
        "normalizer": {"type": "BertNormalizer", **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", **model},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_level(folder: Folder, settings: JsonConfig, words: str) -> Json:
    ids = folder.document("vocab.json").values
    merges = [line.split(" ") for line in _lines(folder, "merges.txt") if line and not line.startswith("#version")]
    prefix = settings.get_bool("add_prefix_space", False)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": not words}
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": {"type": "NFC"} if words else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]} if words else to_bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "decoder": to_bytes,
    }


def _token(stated: object, settings: JsonConfig, **fixed: bool) -> Json:
    """Describes an added token, which the settings give as its spelling or as an object."""
    entry = JsonConfig(stated if isinstance(stated, dict) else {"content": stated}, settings.source).replace(**fixed)
    entry = entry.with_defaults(normalized=not entry.get_bool("special", False))
    return {"content": entry.get_str("content"), **{flag: entry.get_bool(flag, False) for flag in _FLAGS}}


def _added_tokens(folder: Folder, settings: JsonConfig, special: list[Json]) -> list[Json]:
    """Lists the added tokens in the order of their ids. Special ones that no file numbers come last."""
    for name in "additional_special_tokens", "extra_special_tokens":
        if isinstance(others := settings.values.get(name) or [], dict):
            others = [*others.values()]
        listed = settings.replace(**{name: others}).get_list(name)
        special = special + [_token(own, settings, special=True) for own in listed.values.values()]
    by_content = {token["content"]: token for token in special}
    if "added_tokens_decoder" in settings:
        numbered = settings.get_object("added_tokens_decoder")
        if not all(key.isdecimal() for key in numbered.values):
            numbered.fail("its keys must be token ids")
        tokens = [_token(numbered.values[key], settings) for key in sorted(numbered.values, key=int)]
    else:
        ids = folder.document("added_tokens.json", optional=True)
        pieces = sorted(ids.values, key=lambda piece: ids.get_int(piece, minimum=0))
        tokens = [by_content.get(piece) or _token(piece, settings) for piece in pieces]
    first = {token["content"]: token for token in tokens}
    return [*first.values(), *(token for content, token in by_content.items() if content not in first)]


def _post_processor(kind: _Kind, settings: JsonConfig, named: dict[str, tuple[str, int]]) -> Json | None:
    if kind.processor:
        offsets = {"trim_offsets": True, "add_prefix_space": False} if kind.processor == "RobertaProcessing" else {}
        return {"type": kind.processor, "sep": named["sep"], "cls": named["cls"], **offsets}
    added: dict[str, tuple[str, int]] = {role: named[role] for role in ("bos", "eos") if role in named}
    added = {role: token for role, token in added.items() if settings.get_bool(f"add_{role}_token", False)}

    def framed(text: str, segment: int) -> list[Json]:
        parts = {role: {"SpecialToken": {"id": piece, "type_id": segment}} for role, (piece, _) in added.items()}
        parts["text"] = {"Sequence": {"id": text, "type_id": segment}}
        return [parts[role] for role in ("bos", "text", "eos") if role in parts]

    special = {piece: {"id": piece, "ids": [token], "tokens": [piece]} for piece, token in added.values()}
    template = {"single": framed("A", 0), "pair": framed("A", 0) + framed("B", 1), "special_tokens": special}
    return {"type": "TemplateProcessing", **template} if added else None

"""Turns a GGUF file's tokenizer metadata into the files that a Hugging Face checkpoint would have."""

import json
import math
import re
from typing import Any

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.weights.gguf import splitting
from hotloop.weights.gguf.architecture import GgufArchitecture
from hotloop.weights.gguf.architectures.registry import ARCHITECTURES
from hotloop.weights.gguf.keys import shortest
from hotloop.weights.gguf.splitting import PREPEND_SCHEME, SPACE, Json, normalizer, sentencepiece_stages

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MAX_PIECE_LENGTH = 1024
MAX_ADDED = 1 << 15  # the libraries take quadratic time over added tokens, and seconds for this many
_MERGE_WORK = 1 << 26  # characters in all the ways to cut each piece in two; Gemma's take a sixth of this
_KEY, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
_ENCODER_ROLES = {"cls": "cls", "sep": "seperator", "mask": "mask"}  # The format has this misspelling.
_DEFAULT_ROLES = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "bert": {"unk": 100}, "t5": {"unk": 2}}
_FALLBACK: Json = {"byte_fallback": True, "fuse_unk": True}
_ORIGINAL = "tokenizer.huggingface.json"
_SAMPLING, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
# The converter copies every other setting from generation_config.json under the name that it has there.
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_HONOURED = {"model", "pre", "tokens", "token_type", "scores", "merges", "add_space_prefix", "eos_token_ids"}
_HONOURED |= {"normalizer.nfc", "normalizer.lowercase", "metaspace.prepend_scheme", "suppress_tokens"}
_ALSO_HONOURED = {"bert": {"normalizer.strip_accents"}, "t5": {"precompiled_charsmap", "remove_extra_whitespaces"}}
# The other roles of tokens play no part in generating, and spaces are never cleaned up, whatever the checkpoint.
_HARMLESS = re.compile(r"\w+_token_id|add_\w+_token|token_type_count|clean_spaces")
# A file has room for one end token of each kind, and often names fewer than the model writes.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<|EOT|>", "<\uff5cend▁of▁sentence\uff5c>"}  # Gemma's </s> is an HTML tag
_ENDS_IF_CONTROL |= {"<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|eot|>", "[EOS]", "[EOT]"}
# These are special in Gemma 4's own tokenizer. The converter makes them plain, for llama.cpp's parser to see.
_GEMMA4_MARKERS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"}
_GEMMA4_MARKERS.add('<|"|>')


def tokenizer_files(metadata: JsonConfig) -> dict[str, str]:
    """Returns the texts of tokenizer.json, tokenizer_config.json and generation_config.json, by name."""
    model = metadata.get_str(_KEY + "model")
    models = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4, "bert": _wordpiece, "t5": _unigram}
    if model not in models:
        supported = ", ".join(models)
        metadata.fail(f"the tokenizer model {brief(model)} is not supported; the supported ones are {supported}")
    _refuse_unknown(metadata, _HONOURED | _ALSO_HONOURED.get(model, set()))
    vocabulary = _Vocabulary(metadata, model)
    tokenizer = models[model](metadata, vocabulary)
    special = {f"{role}_token": vocabulary.pieces[token] for role, token in vocabulary.roles.items()}
    ends = sorted({*vocabulary.ends(), *_listed_ids(metadata, _KEY + "eos_token_ids")})
    files = {
        "tokenizer.json": {"version": "1.0", "truncation": None, "padding": None, **tokenizer},
        "tokenizer_config.json": {**special, "chat_template": _chat_template(metadata)},
        "generation_config.json": {**_generation_fields(metadata, vocabulary.size), "eos_token_id": ends},
    }
    texts = {name: json.dumps(values, ensure_ascii=False) for name, values in files.items()}
    return texts | {"tokenizer.json": metadata.get_str(_ORIGINAL, texts["tokenizer.json"])}


def _generation_fields(metadata: JsonConfig, vocabulary: int) -> dict[str, Any]:
    """Returns all settings except the stop tokens, which come from the vocabulary."""
    fields = {}
    for key, value in metadata.values.items():
        if key.startswith(_SAMPLING):
            name = key.removeprefix(_SAMPLING)
            fields[_RENAMED.get(name, name)] = shortest(value)
    if _SUPPRESSED in metadata:
        # A token outside the vocabulary is never drawn in any case.
        fields["suppress_tokens"] = [token for token in _listed_ids(metadata, _SUPPRESSED) if 0 <= token < vocabulary]
    return fields


def _listed_ids(metadata: JsonConfig, key: str) -> list[int]:
    """Returns the token ids under a key, or an empty list if it is absent."""
    ids = metadata.values.get(key, [])
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        metadata.fail(f"{key} must be a list of token ids")
    return ids


def _refuse_unknown(metadata: JsonConfig, honoured: set[str]) -> None:
    """Refuses any other tokenizer key, since it might change the tokens, unless it is false or empty."""
    for key, value in metadata.values.items():
        name = key.removeprefix(_KEY)
        is_known = name in honoured or _HARMLESS.fullmatch(name) or key.startswith((_TEMPLATE, _ORIGINAL))
        if key.startswith("tokenizer.") and value and not is_known:
            metadata.fail(f"{key} is {brief(value)}, which is not supported")


def _array(metadata: JsonConfig, name: str, kinds: set[type], expected: str, count: int | None = None) -> list[Any]:
    """Returns a checked copy of a list. `JsonConfig.get_list` is too slow for lists as long as a vocabulary."""
    entries = metadata.values.get(_KEY + name)
    if not isinstance(entries, list) or not set(map(type, entries)) <= kinds:
        metadata.fail(f"{_KEY}{name} " + ("is missing" if entries is None else f"must be a list of {expected}"))
    if count is not None and len(entries) != count:
        metadata.fail(f"{_KEY}{name} has {len(entries)} entries for {count} tokens")
    return entries.copy()


def _architecture(metadata: JsonConfig) -> GgufArchitecture | None:
    return ARCHITECTURES.get(metadata.get_str("general.architecture", ""))


class _Vocabulary:
    def __init__(self, metadata: JsonConfig, model: str) -> None:
        architecture = _architecture(metadata)
        self.is_encoders = model == "bert" or bool(architecture and architecture.is_encoder)
        self.pieces: list[str] = _array(metadata, "tokens", {str}, "strings")
        self.size = len(self.pieces)
        if not 0 < max(map(len, self.pieces), default=0) <= MAX_PIECE_LENGTH:
            metadata.fail(f"{_KEY}tokens must have pieces, of at most {MAX_PIECE_LENGTH} characters each")
        metadata = metadata.with_defaults(**{_KEY + "token_type": [NORMAL] * self.size})
        self.types: list[int] = _array(metadata, "token_type", {int}, "whole numbers", self.size)
        if not all(NORMAL <= kind <= BYTE for kind in self.types):
            metadata.fail(f"{_KEY}token_type must hold numbers from {NORMAL} to {BYTE}")
        self.roles = {role: token for role, token in _DEFAULT_ROLES.get(model, {}).items() if token < self.size}
        for role, name in (_ROLES | _ENCODER_ROLES if self.is_encoders else _ROLES).items():
            if (key := f"{_KEY}{name}_token_id") in metadata:
                token = self.roles[role] = metadata.values[key]
                if type(token) is not int or not 0 <= token < self.size:
                    metadata.fail(f"{key} must be a token id below {self.size}, not {brief(token)}")
        if model == "bert":
            self._spell_as_wordpiece()
        if self.is_encoders:
            self._complete_roles()
        self._correct_types()
        if len(self.added()) > MAX_ADDED:
            metadata.fail(f"{_KEY}token_type marks more than {MAX_ADDED} tokens as control or user-defined")
        self.ids = self._name_each_once()

    def _spell_as_wordpiece(self) -> None:
        """The converter marks the pieces that start a word, whereas WordPiece marks those that continue one."""
        for role, piece in ("cls", "[CLS]"), ("sep", "[SEP]"):
            if piece in self.pieces:
                self.roles.setdefault(role, self.pieces.index(piece))
        for token, piece in enumerate(self.pieces):
            is_bracketed = piece.startswith("[") and piece.endswith("]")  # Older converters left these as they were.
            if self.types[token] not in (CONTROL, UNKNOWN) and not is_bracketed:
                self.pieces[token] = piece[1:] if piece.startswith(SPACE) else f"##{piece}"

    def _complete_roles(self) -> None:
        """An encoder's first and last tokens each have two names, and every token with a role is special."""
        for role, other in ("bos", "cls"), ("eos", "sep"), ("sep", "eos"):
            if other in self.roles:
                self.roles.setdefault(role, self.roles[other])
        if (mask := self.roles.get("mask")) and self.types[mask] == UNUSED:
            self.pieces[mask] = "<mask>"  # XLM-RoBERTa's is not in the SentencePiece model that the converter reads.
        for token in self.roles.values():
            self.types[token] = CONTROL

    def _correct_types(self) -> None:
        """Older converters gave padding and the ends of turns other types. The original has no padding at its end."""
        for token, piece in enumerate(self.pieces):
            if piece in _ENDS:
                self.types[token] = CONTROL
            elif not piece or piece == f"[PAD{token}]":
                self.types[token] = UNUSED
        while len(self.types) > max(self.roles.values(), default=0) + 1 and self.types[-1] == UNUSED:
            del self.pieces[-1], self.types[-1]

    def _name_each_once(self) -> dict[str, int]:
        """A piece that occurs twice goes to the added token, or else to the first. The other becomes padding."""
        ids: dict[str, int] = {}
        for token in [*self.added(), *range(len(self.pieces))]:
            ids.setdefault(self.pieces[token], token)
        ids.pop("", None)
        for token, piece in enumerate(self.pieces):
            if ids.get(piece) != token:
                name = f"[PAD{token}]"
                while ids.setdefault(name, token) != token:
                    name += "_"
                self.pieces[token], self.types[token] = name, UNUSED
        return ids

    def added(self) -> list[int]:
        """Lists the added tokens, which are found in a text before it is split."""
        return [token for token, kind in enumerate(self.types) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]

    def ends(self) -> list[int]:
        named = {self.ids[piece] for piece in _ENDS | _ENDS_IF_CONTROL if piece in self.ids}
        listed = {self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles}
        ends = listed | {token for token in named if self.types[token] == CONTROL}
        if "<|return|>" in self.ids and "<|call|>" in self.ids:  # gpt-oss ends its reasoning so, and goes on to answer
            ends -= {self.ids.get("<|end|>")}
        return sorted(ends)


def _added_tokens(metadata: JsonConfig, vocabulary: _Vocabulary) -> list[Json]:
    """Describes the added tokens, though no key says which of them swallow the white space beside them.

    Phi-4's do so on both sides. Most of those of Phi-3 and Phi-4-mini do so on their right, and a mask on its left.
    """
    names = (metadata.get_str("general.architecture", "") + " " + metadata.get_str("general.name", "")).lower()
    pre, is_phi = metadata.get_str(_KEY + "pre", ""), "phi3" in names or "phi-3" in names
    both = pre == "dbrx" and "<|im_sep|>" in vocabulary.ids
    right = is_phi and (pre == "gpt-4o" or metadata.get_str(_KEY + "model") == "llama")
    added = []
    for token in vocabulary.added():
        piece, special = vocabulary.pieces[token], vocabulary.types[token] != USER_DEFINED
        rstrip = both or (right and piece not in ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"))
        lstrip, normalized = both or token == vocabulary.roles.get("mask"), vocabulary.is_encoders and not special
        flags = {"special": special, "single_word": False, "lstrip": lstrip, "rstrip": rstrip, "normalized": normalized}
        added.append({"id": token, "content": piece, **flags})
    return added


def _byte_level(metadata: JsonConfig, vocabulary: _Vocabulary) -> Json:
    architecture, ids = _architecture(metadata), vocabulary.ids
    pre = splitting.byte_level_splitting(metadata, architecture.pre_tokenizers if architecture else {})
    if "\n" in ids and "Ċ" not in ids:  # the converter decodes added tokens, even one that is also a byte's piece
        token = ids["Ċ"] = ids.pop("\n")
        vocabulary.pieces[token], vocabulary.types[token] = "Ċ", NORMAL
    if metadata.get_str(PREPEND_SCHEME, "never") != "never":
        metadata.fail(f"{PREPEND_SCHEME} is not supported for a byte-level vocabulary")
    merges = _listed_merges(metadata, ids)
    return {
        "added_tokens": _added_tokens(metadata, vocabulary),
        "normalizer": normalizer(metadata, pre.composes),
        **pre.stages(),
        "post_processor": _post_processor(metadata, vocabulary, pre.adds_bos),
        "model": {"type": "BPE", "ignore_merges": pre.ignore_merges, "vocab": ids, "merges": merges},
    }


def _listed_merges(metadata: JsonConfig, ids: dict[str, int]) -> list[list[str]]:
    merges = [merge.split(" ") for merge in _array(metadata, "merges", {str}, "strings")]
    for pair in merges:
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids or pair[0] + pair[1] not in ids:
            metadata.fail(f"{_KEY}merges has {brief(' '.join(pair))}, which does not join two tokens into a third")
    return merges


def _gemma4(metadata: JsonConfig, vocabulary: _Vocabulary) -> Json:
    """Builds a tokenizer that has SentencePiece's pieces, but a list of merges in place of scores."""
    for piece in _GEMMA4_MARKERS & vocabulary.ids.keys():
        vocabulary.types[vocabulary.ids[piece]] = CONTROL
    # The model needs its BOS, though the first files that were published say not to add it.
    metadata = metadata.replace(**{_KEY + "add_bos_token": None})
    stages = sentencepiece_stages(metadata, usual_prefix=False, after_special_tokens=True)
    return _with_byte_fallback(metadata, vocabulary, stages, _listed_merges(metadata, vocabulary.ids))


def _sentencepiece(metadata: JsonConfig, vocabulary: _Vocabulary) -> Json:
    # Mistral's later templates write the spaces after special tokens themselves, and their tokenizers add none.
    is_mistral = "[INST]" in vocabulary.ids or " [INST]" in metadata.get_str(_TEMPLATE, "")
    stages = sentencepiece_stages(metadata, usual_prefix=True, after_special_tokens=not is_mistral)
    return _with_byte_fallback(metadata, vocabulary, stages, _merges_by_score(metadata, vocabulary))


def _with_byte_fallback(metadata: JsonConfig, vocabulary: _Vocabulary, stages: Json, merges: list[Any]) -> Json:
    unknown = vocabulary.pieces[vocabulary.roles["unk"]] if "unk" in vocabulary.roles else None
    return {
        "added_tokens": _added_tokens(metadata, vocabulary),
        **stages,
        "post_processor": _post_processor(metadata, vocabulary, adds_bos=True),
        "model": {"type": "BPE", **_FALLBACK, "unk_token": unknown, "vocab": vocabulary.ids, "merges": merges},
    }


def _wordpiece(metadata: JsonConfig, vocabulary: _Vocabulary) -> Json:
    # llama.cpp always frames a text in the two tokens, whatever these keys say.
    framed = metadata.replace(**{f"{_KEY}add_{role}_token": role != "sep" for role in ("bos", "eos", "sep")})
    has_segments = metadata.get_int(_KEY + "token_type_count", 1) > 1
    unknown = vocabulary.pieces[_unknown(metadata, vocabulary)]
    settings = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "added_tokens": _added_tokens(metadata, vocabulary),
        **splitting.wordpiece_stages(metadata),
        "post_processor": _post_processor(framed, vocabulary, adds_bos=True, second_segment=int(has_segments)),
        "model": {"type": "WordPiece", **settings, "vocab": vocabulary.ids},
    }


def _unigram(metadata: JsonConfig, vocabulary: _Vocabulary) -> Json:
    scored = list(zip(vocabulary.pieces, _scores(metadata, vocabulary), strict=False))  # Padding has been cut off.
    if not all(math.isfinite(score) for _, score in scored):
        metadata.fail(f"{_KEY}scores must be finite")
    return {
        "added_tokens": _added_tokens(metadata, vocabulary),
        **splitting.unigram_stages(metadata),
        "post_processor": _post_processor(metadata, vocabulary, adds_bos=False),
        "model": {"type": "Unigram", "unk_id": _unknown(metadata, vocabulary), "vocab": scored, "byte_fallback": False},
    }


def _unknown(metadata: JsonConfig, vocabulary: _Vocabulary) -> int:
    if "unk" not in vocabulary.roles:
        metadata.fail(f"{_KEY}unknown_token_id is missing")
    return vocabulary.roles["unk"]


def _scores(metadata: JsonConfig, vocabulary: _Vocabulary) -> list[float]:
    scores = _array(metadata, "scores", {float, int}, "numbers", vocabulary.size)
    if any(map(math.isnan, scores)):
        metadata.fail(f"{_KEY}scores must be a list of numbers")
    return scores


def _merges_by_score(metadata: JsonConfig, vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every cut of a piece into two is a merge."""
    scores = _scores(metadata, vocabulary)
    score = {piece: scores[token] for piece, token in vocabulary.ids.items() if vocabulary.types[token] == NORMAL}
    if sum(len(piece) ** 2 for piece in score) > _MERGE_WORK:
        metadata.fail(f"{_KEY}tokens has too many long pieces")
    if len(set(score.values())) == 1:  # converted without scores: ids are in their order, but for runs of spaces
        score = {piece: -vocabulary.ids[piece] if piece.strip(SPACE) else -math.inf for piece in score}
    cuts = ((piece[:n], piece[n:]) for piece in score for n in range(1, len(piece)) if piece[:n] in score)
    merges = [pair for pair in cuts if pair[1] in score]
    # Among equals it takes the leftmost, which in a run of one character is the one that has grown longest.
    return sorted(merges, key=lambda pair: (-score[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _post_processor(
    metadata: JsonConfig, vocabulary: _Vocabulary, adds_bos: bool, second_segment: int = 0
) -> Json | None:
    """Frames a text as BOS, text, EOS. In a pair, there follow a separator, the second text, and EOS again.

    The file says which of these tokens are added. By default an encoder has them all, as RoBERTa does.
    """
    added: dict[str, list[str]] = {}
    for role in "bos", "eos", "sep":
        is_usual = (vocabulary.is_encoders or (adds_bos and role == "bos")) and role in vocabulary.roles
        is_added = metadata.get_bool(f"{_KEY}add_{role}_token", is_usual) and (role != "sep" or vocabulary.is_encoders)
        if is_added and role not in vocabulary.roles:
            metadata.fail(f"{_KEY}add_{role}_token is set, but {_KEY}{role}_token_id is missing")
        added[role] = [vocabulary.pieces[vocabulary.roles[role]]] if is_added else []

    def framed(before: str, text: str, segment: int) -> list[Json]:
        parts = [*(("SpecialToken", piece) for piece in added[before]), ("Sequence", text)]
        parts += [("SpecialToken", piece) for piece in added["eos"]]
        return [{kind: {"id": name, "type_id": segment}} for kind, name in parts]

    pieces = [piece for own in added.values() for piece in own]
    special = {piece: {"id": piece, "ids": [vocabulary.ids[piece]], "tokens": [piece]} for piece in pieces}
    single = framed("bos", "A", 0)
    pair = single + framed("sep", "B", second_segment)
    template = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
    return template if special else None


def _chat_template(metadata: JsonConfig) -> str | list[Json] | None:
    keys = {key.removeprefix(_TEMPLATE + "."): key for key in metadata.values if key.startswith(_TEMPLATE + ".")}
    if not keys:
        return metadata.get_str(_TEMPLATE) if _TEMPLATE in metadata else None
    if _TEMPLATE in metadata:
        keys = {"default": _TEMPLATE, **keys}
    return [{"name": name, "template": metadata.get_str(key)} for name, key in keys.items()]

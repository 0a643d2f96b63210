"""GGUF tokenizer metadata, made from an original tokenizer as llama.cpp's converter makes it."""

import io
import json
import random
from pathlib import Path

import sentencepiece

from hotloop.core.json_config import Folder, JsonConfig
from hotloop.weights.gguf.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, tokenizer_files

TEXTS = [
    "",
    " ",
    "Hello world",
    "  two before, three   within and one after ",
    "I'm sure they'LL say it's O'Neil's, aren't you? HTTPServer camelCase",
    "Größere Äpfel kosten 1234567,89 €; déjà vu, cafe\u0301",
    "Съешь же ещё этих мягких булок. Καλημέρα κόσμε",
    "日本語のテキストと中文文本。한국어 문장 ２０２４年",
    "مرحبا بالعالم ٣٤٥ שלום नमस्ते दुनिया สวัสดีครับ",
    "🦩🦩 👩‍👩‍👧 🇩🇪 ✅️ ½ x²",
    "def f(x):\n\tif x >= 10:\r\n        return [\n            1,  22,\n\n\n  333]  # a/b//c\n",
    "a" + " " * 37 + "b" + "=" * 41 + "\n" * 5,
    "\x00\x1b[0m\u00a0\u2003\ufeff\ufffd",
]


def mixtures(extras=(), count=200):
    """The texts, then random runs of parts of them and of the extras."""
    rng, whole = random.Random(0), "".join(TEXTS)
    parts = [whole[start : start + rng.randint(1, 12)] for start in range(len(whole))] + [*extras] * 20
    return [*TEXTS, *extras, *("".join(rng.choices(parts, k=8)) for _ in range(count))]


def tokenizer_keys(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def folder_of(metadata):
    return Folder(Path("model.gguf"), tokenizer_files(JsonConfig(metadata, "model.gguf")))


def byte_level_metadata(tokenizer_json, pre, padding=0, **fields):
    original = json.loads(tokenizer_json)
    entries = {token: (piece, NORMAL) for piece, token in original["model"]["vocab"].items()}
    for added in original["added_tokens"]:
        entries[added["id"]] = added["content"], CONTROL if added["special"] else USER_DEFINED
    rows = [entries.get(token, (f"[PAD{token}]", UNUSED)) for token in range(max(entries) + 1 + padding)]
    tokens, types = map(list, zip(*rows, strict=True))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in original["model"]["merges"]]
    return tokenizer_keys(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges, **fields)


def train_sentencepiece(**options):
    """With Llama's settings. It never sees the emoji, which are left to the byte pieces."""
    prose = (Path(__file__).parents[2] / "src/hotloop/weights/quant/sample.txt").read_text().splitlines()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose + [text for text in TEXTS[:-1] if "🦩" not in text] * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_metadata(model, user_defined=(), **fields):
    tests = {UNKNOWN: model.is_unknown, CONTROL: model.is_control, BYTE: model.is_byte}
    ids = range(model.vocab_size())
    tokens, scores = list(map(model.id_to_piece, ids)), list(map(model.get_score, ids))
    types = [next((kind for kind, test in tests.items() if test(token)), NORMAL) for token in ids]
    for piece in user_defined:
        token = model.piece_to_id(piece)
        tokens[token], types[token], scores[token] = piece.replace("▁", " "), USER_DEFINED, -1000.0
    return tokenizer_keys(model="llama", pre="default", tokens=tokens, token_type=types, scores=scores, **fields)

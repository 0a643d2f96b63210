"""Presents a GGUF file as the Hugging Face checkpoint that it was converted from."""

import json
from pathlib import Path

from hotloop.core.json_config import Folder
from hotloop.weights.contents import Contents
from hotloop.weights.gguf.config import derive_config
from hotloop.weights.gguf.names import present
from hotloop.weights.gguf.saved import Found, Saved
from hotloop.weights.gguf.splits import read_splits
from hotloop.weights.tensors import by_name
from hotloop.weights.tying import same_values


def open_gguf(path: Path) -> Contents:
    """`path` may be any of a model's splits."""
    saved = Saved(path)
    if (found := saved.read()) is None:
        saved.write(found := _derive(path))
    return Contents(Folder(found.files[0], found.texts), found.tensors, found.files)


def _derive(path: Path) -> Found:
    from hotloop.weights.gguf.vocabulary import tokenizer_files  # only a first start needs it

    files, header = read_splits(path)
    stored = by_name(header.tensors)
    embedding, head = stored.get("token_embd.weight"), stored.get("output.weight")
    if embedding and head and same_values(embedding, head):  # the converter keeps a tied checkpoint's copy
        del stored["output.weight"]
    config = derive_config(header.metadata, stored)
    tensors = present(stored, config)
    return Found(files, tensors, {"config.json": json.dumps(config), **tokenizer_files(header.metadata)})

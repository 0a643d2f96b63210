"""Opens a GGUF file as the Hugging Face checkpoint that it was converted from.

The result is cached, because building a tokenizer from a GGUF vocabulary takes seconds.
"""

import json
from pathlib import Path

from hotloop.core.digest import source_digest
from hotloop.core.json_config import Folder
from hotloop.weights.cache.derived import derived_file
from hotloop.weights.contents import Contents
from hotloop.weights.gguf import saved
from hotloop.weights.gguf.splits import read_splits, split_names
from hotloop.weights.tensors import by_name
from hotloop.weights.tying import same_values


def open_gguf(path: Path) -> Contents:
    """Returns the config, tokenizer and tensors of a GGUF model. `path` may be any of its splits."""
    splits = [path.parent / name for name in split_names(path.name)]
    cached = derived_file(splits[0], "gguf.contents", splits, source_digest(__name__))
    contents = saved.decode(data, path.parent) if (data := cached.read()) else None
    if not contents or path not in contents.files:  # a whole file may have a split's name
        contents = _derive(path)
        cached.write(saved.encode(contents), f"{contents.files[0]}, config and tokenizer")
    return contents


def _derive(path: Path) -> Contents:
    from hotloop.weights.gguf.architectures.registry import convert  # only a first start needs these
    from hotloop.weights.gguf.vocabulary import tokenizer_files

    files, header = read_splits(path)
    stored = by_name(header.tensors)
    embedding, head = stored.get("token_embd.weight"), stored.get("output.weight")
    if embedding and head and same_values(embedding, head):  # the converter keeps a tied checkpoint's copy
        del stored["output.weight"]
    config, tensors = convert(header.metadata, stored)
    texts = {"config.json": json.dumps(config), **tokenizer_files(header.metadata)}
    return Contents(Folder(files[0], texts), tensors, files)

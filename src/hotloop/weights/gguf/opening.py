"""Opens a GGUF file as the Hugging Face checkpoint that it was converted from.

The result is cached, because building a tokenizer from a GGUF vocabulary takes seconds.
"""

import json
from pathlib import Path

from hotloop.core.digest import source_digest
from hotloop.core.json_config import Folder
from hotloop.weights import views
from hotloop.weights.cache.derived import derived_file
from hotloop.weights.gguf.splits import read_splits, split_names
from hotloop.weights.quant.ggml import ggml_method
from hotloop.weights.tensors import Contents, StoredTensor, by_name
from hotloop.weights.tying import same_values


def open_gguf(path: Path) -> Contents:
    """Returns the config, tokenizer and tensors of a GGUF model. `path` may be any of its splits."""
    splits = [path.parent / name for name in split_names(path.name)]
    cached = derived_file(splits[0], "gguf.contents", splits, source_digest(__name__))
    contents = _decode(data, path.parent) if (data := cached.read()) else None
    if not contents or path not in contents.files:  # a whole file may have a split's name
        contents = _derive(path)
        cached.write(_encode(contents), f"{contents.files[0]}, config and tokenizer")
    return contents


def _derive(path: Path) -> Contents:
    from hotloop.weights.gguf.architectures.registry import convert  # only a first start needs these
    from hotloop.weights.gguf.vocabulary import tokenizer_files

    files, header = read_splits(path)
    stored = by_name(header.tensors)
    embedding, head = stored.get("token_embd.weight"), stored.get("output.weight")
    if embedding and head and same_values(embedding, head):  # the converter keeps a tied checkpoint's copy
        del stored["output.weight"]
    texts, tensors = convert(header.metadata, stored)
    return Contents(Folder(files[0], texts | tokenizer_files(header.metadata)), tensors, files)


def _encode(contents: Contents) -> bytes:
    """Returns a line of JSON that lists the files by name, the tensors and the sizes of the texts, then the texts."""
    texts = {name: text.encode() for name, text in (contents.folder.texts or {}).items()}
    tensors = {}
    for name, t in contents.tensors.items():
        listed = [(type(view).__name__, vars(view)) for view in t.views]
        tensors[name] = t.name, t.path.name, t.offset, t.size, t.type_name, t.shape, listed
    index = [file.name for file in contents.files], tensors, {name: len(text) for name, text in texts.items()}
    return b"".join([json.dumps(index).encode(), b"\n", *texts.values()])


def _decode(data: bytes, folder: Path) -> Contents:
    """Reverses `_encode`, for a model whose files are in `folder`."""
    start = data.index(b"\n") + 1
    names, described, sizes = json.loads(data[:start])
    files, tensors, texts = {name: folder / name for name in names}, {}, {}
    for name, (stored_name, file, offset, size, type_name, shape, listed) in described.items():
        own = tuple(getattr(views, kind)(**fields) for kind, fields in listed)
        tensors[name] = StoredTensor(stored_name, files[file], offset, size, ggml_method(type_name), tuple(shape), own)
    for name, size in sizes.items():
        texts[name] = str(memoryview(data)[start : start + size], "utf-8")
        start += size
    return Contents(Folder(files[names[0]], texts), tensors, list(files.values()))

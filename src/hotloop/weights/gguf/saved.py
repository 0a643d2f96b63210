"""The form in which an opened GGUF model is cached.

It is one line of JSON that lists the files, the tensors and the sizes of the texts, and then the texts themselves.
"""

import json
from pathlib import Path

from hotloop.core.json_config import Folder
from hotloop.weights import views
from hotloop.weights.contents import Contents
from hotloop.weights.quant.ggml import ggml_method
from hotloop.weights.tensors import StoredTensor


def encode(contents: Contents) -> bytes:
    """Serialises a GGUF model's contents. Files are recorded by name alone, so the folder may be reached by any path."""
    texts = {name: text.encode() for name, text in (contents.folder.texts or {}).items()}
    tensors = {}
    for name, tensor in contents.tensors.items():
        listed = [(type(view).__name__, vars(view)) for view in tensor.views]
        tensors[name] = (
            tensor.name,
            tensor.path.name,
            tensor.offset,
            tensor.size,
            tensor.type_name,
            tensor.shape,
            listed,
        )
    index = [file.name for file in contents.files], tensors, {name: len(text) for name, text in texts.items()}
    return b"".join([json.dumps(index).encode(), b"\n", *texts.values()])


def decode(data: bytes, folder: Path) -> Contents:
    """Reverses `encode`, for a model whose files are in `folder`."""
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

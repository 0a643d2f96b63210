"""Reads a model that is split over several GGUF files. The first holds the metadata, and its name leads to the rest."""

import re
from pathlib import Path

from hotloop.core.errors import CheckpointError, brief
from hotloop.core.json_config import JsonConfig
from hotloop.weights.gguf.header import MAX_TENSORS, GgufHeader, read_header

MAX_SPLITS = 1024
_SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def split_names(name: str) -> list[str]:
    """Returns the names of all of a model's files, given the name of any one."""
    match = _SPLIT.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]) <= MAX_SPLITS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def unsplit_name(name: str) -> str:
    """Returns a file's name without its split numbers."""
    return _SPLIT.sub(r"\1\4", name)


def read_splits(path: Path) -> tuple[list[Path], GgufHeader]:
    """Returns all of a model's files, and their headers merged into one."""
    given = read_header(path)
    if given.metadata.values.get("split.count", 0) in (0, 1):  # merging leaves a count of 0
        return [path], given
    count = given.metadata.get_int("split.count", maximum=MAX_SPLITS)
    files = [path.with_name(name) for name in split_names(path.name)]
    if len(files) != count:
        raise CheckpointError(f"{path} is one of {count} splits, so it needs a name like NAME-00001-of-{count:05}.gguf")

    whole = GgufHeader(given.metadata, [])
    for number, file in enumerate(files):
        if not file.exists():
            raise CheckpointError(f"{file} is missing; download or copy all {count} splits")
        header = given if file == path else read_header(file)
        _expect(header.metadata, "split.no", number)
        _expect(header.metadata, "split.count", count)
        total = given.metadata.get_int("split.tensors.count", maximum=MAX_TENSORS)
        _expect(header.metadata, "split.tensors.count", total)
        whole = GgufHeader(whole.metadata if number else header.metadata, whole.tensors + header.tensors)
        if len(whole.tensors) > MAX_TENSORS:
            header.metadata.fail(f"the splits have more than the limit of {MAX_TENSORS} tensors")
    _expect(whole.metadata, "split.tensors.count", len(whole.tensors))
    return files, whole


def _expect(metadata: JsonConfig, key: str, expected: int) -> None:
    if (value := metadata.values.get(key)) != expected:
        metadata.fail(f"{key} is {brief(value)}, not {expected}; the splits are misnamed or of different models")

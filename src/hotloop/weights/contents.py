"""Defines what a checkpoint holds, in whichever format it is stored."""

from pathlib import Path
from typing import NamedTuple

from hotloop.core.json_config import Folder
from hotloop.weights.tensors import StoredTensor


class Contents(NamedTuple):
    """An opened checkpoint, whose tensors have been located but not read."""

    folder: Folder  # config.json, the tokenizer's files and so on
    tensors: dict[str, StoredTensor]  # by the names that transformers gives them
    files: list[Path]  # the files that hold the tensors

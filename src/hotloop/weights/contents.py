"""What a checkpoint holds, in whichever format it is stored."""

from pathlib import Path
from typing import NamedTuple

from hotloop.core.json_config import Folder
from hotloop.weights.tensors import StoredTensor


class Contents(NamedTuple):
    folder: Folder  # config.json, the tokenizer's files and so on
    tensors: dict[str, StoredTensor]  # by the names that transformers gives them
    files: list[Path]  # that hold the tensors

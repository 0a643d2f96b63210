"""From a model's name to a folder. Downloads go to the Hugging Face cache, which other tools share."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hotloop.core.errors import CheckpointError, brief, reason
from hotloop.core.report import notice
from hotloop.weights.safetensors import INDEX, SINGLE, weight_files

_REQUIRED = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OPTIONAL = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json", INDEX]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def resolve(model: str, vet: Callable[[Path], object]) -> Path:
    """`vet` sees the folder before any weights are downloaded, and raises if they would be of no use."""
    try:
        path = Path(model).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {brief(model, 300)}: {reason(error)}") from error
    if is_folder and model:
        return path.absolute()
    if is_file:
        raise CheckpointError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
    if not _HUB_ID.fullmatch(model):
        raise CheckpointError(f"{brief(model, 300)} is neither a folder nor a hub id such as owner/name")
    cached = _cached(model)
    if cached and _holds(cached, _REQUIRED):
        return cached
    try:
        return _download(model, vet)
    except CheckpointError:
        if cached and _holds(cached, _REQUIRED[:2]):  # some models have no tokenizer_config.json
            return cached
        raise


def _cached(model: str) -> Path | None:
    """Follows the cache's documented layout: importing the hub's client would take a quarter of a start."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE) / ("models--" + model.replace("/", "--"))
    with suppress(OSError, UnicodeDecodeError):
        return root / "snapshots" / (root / "refs/main").read_text().strip()
    return None


def _holds(folder: Path, names: list[str]) -> bool:
    return all((folder / name).exists() for name in names + weight_files(folder))


def _download(model: str, vet: Callable[[Path], object]) -> Path:
    """Weights come last, so a folder that has them all is complete."""
    notice(f"downloading {model}")
    folder = _fetch(model, _REQUIRED + _OPTIONAL)
    vet(folder)
    _fetch(model, weight_files(folder))
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        raise CheckpointError(f"{model} has no safetensors weights; choose a copy of the model that has")
    return folder


def _fetch(model: str, names: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=names))
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{model} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise CheckpointError(f"{model} is not a folder, and cannot be downloaded: {reason(error)}") from error

"""Finds a model's folder or GGUF file by its name. Downloads go to the Hugging Face cache, which other tools share."""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from hotloop.core.errors import CheckpointError, brief, reason
from hotloop.core.json_config import PICKLE_REMEDY
from hotloop.core.logging import notice, printable
from hotloop.weights.gguf.header import MAGIC, OLD_MAGICS
from hotloop.weights.gguf.splits import split_names
from hotloop.weights.gguf.tags import gguf_models, listing, matching
from hotloop.weights.safetensors import INDEX, SINGLE, weight_files
from hotloop.weights.snapshots import SMALL_FILES, lacking, record_absences

_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?::(.+))?", re.ASCII)
_PICKLES = ".bin", ".pt", ".pth", ".ckpt"
_LISTS = "hotloop"  # a folder beside a repository's snapshots, with the names of all GGUF files of each


def resolve(model: str, vet: Callable[[Path], object]) -> Path:
    """Returns the folder or GGUF file for a path or hub id, downloading it if need be.

    `vet` sees a folder before any weights are downloaded, and raises if they would be of no use.
    """
    try:
        path = Path(model).expanduser()
        if (path.is_dir() and model) or (path.is_file() and _is_gguf(path)):
            return path.absolute()
        is_file = path.is_file()
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {brief(model, 300)}: {reason(error)}") from error
    if is_file and path.suffix.lower() in _PICKLES:
        raise CheckpointError(f"{model} is neither safetensors nor GGUF; {PICKLE_REMEDY}")
    if is_file:
        raise CheckpointError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
    if path.suffix.lower() == ".gguf" and ":" not in model:
        raise CheckpointError(f"there is no file {brief(model, 300)}; one on the hub is given as owner/name:file.gguf")
    if not (match := _HUB_ID.fullmatch(model)):
        raise CheckpointError(f"{brief(model, 300)} is neither a folder nor a hub id such as owner/name")
    repository, tag = match.groups()
    if tag:
        return _cached_gguf(repository, tag) or _download_gguf(repository, tag)
    cached = _cached(model)
    if not cached or not all((cached / name).exists() for name in weight_files(cached)):
        return _download(model, vet)
    if absent := lacking(cached):
        _complete(model, cached, absent)
    return cached


def _is_gguf(path: Path) -> bool:
    """Also accepts the older GGML formats, so that the parser can refuse them by name."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) in (MAGIC, *OLD_MAGICS)


def _root(repository: str) -> Path:
    """Returns a repository's cache folder by the documented layout, since the hub's client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / ("models--" + repository.replace("/", "--"))


def _cached(repository: str) -> Path | None:
    with suppress(OSError, UnicodeDecodeError):
        return _root(repository) / "snapshots" / (_root(repository) / "refs/main").read_text().strip()
    return None


def _cached_gguf(repository: str, tag: str) -> Path | None:
    """A download at a later commit moves `refs/main`, so earlier snapshots that were listed count too."""
    latest, root = _cached(repository), _root(repository)
    earlier = [root / "snapshots" / path.stem for path in sorted((root / _LISTS).glob("*.json"))]
    for folder in filter(None, [latest, *earlier]):
        try:
            files = [str(name) for name in json.loads(_list_path(folder).read_bytes())]
            found = matching(files, tag, loosely=True)
        except (OSError, ValueError, TypeError):  # Another tool fetched these, and the hub may have a better match.
            found = matching([str(path.relative_to(folder)) for path in folder.rglob("*")], tag, loosely=False)
        if len(found) == 1 and all((folder / name).exists() for name in split_names(found[0])):
            return folder / found[0]
    return None


def _list_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / _LISTS / f"{snapshot.name}.json"


def _download_gguf(repository: str, tag: str) -> Path:
    files = _list_files(repository)
    models, found = gguf_models(files), matching(files, tag, loosely=True)
    if not models:
        raise CheckpointError(f"{repository} has no GGUF model; leave out the colon and what follows it")
    if not found:
        raise CheckpointError(f"{repository} has no GGUF model for {brief(tag)}; it has {listing(models)}")
    if len(found) > 1:
        raise CheckpointError(f"{repository} has several models for {brief(tag)}; choose one of {listing(found)}")
    names = split_names(found[0])
    if absent := [name for name in names if name not in files]:
        raise CheckpointError(f"{repository} lacks the split {printable(absent[0])}")
    notice(f"downloading {found[0]} from {repository}")
    folder = _fetch(repository, names)
    with suppress(OSError):
        _list_path(folder).parent.mkdir(exist_ok=True)
        _list_path(folder).write_text(json.dumps([name for name in files if name.lower().endswith(".gguf")]))
    return folder / found[0]


def _download(model: str, vet: Callable[[Path], object]) -> Path:
    files = _list_files(model)
    if SINGLE not in files and INDEX not in files:
        if models := gguf_models(files):
            raise CheckpointError(f"{model} has only GGUF weights; give {model}:TAG with one of {listing(models)}")
        if any(name.endswith(_PICKLES) for name in files):
            raise CheckpointError(f"{model} has no safetensors weights; {PICKLE_REMEDY}")
        raise CheckpointError(f"{model} has no safetensors weights; choose a copy of the model that has")
    notice(f"downloading {model}")
    folder = _fetch(model, ["config.json", *(name for name in [*SMALL_FILES, INDEX] if name in files)])
    record_absences(folder, files)
    vet(folder)
    _fetch(model, weight_files(folder), folder.name)
    return folder


def _complete(model: str, snapshot: Path, absent: list[str]) -> None:
    """Fetches the small files at the snapshot's own commit, so that they suit its weights and those stay."""
    try:
        files = _list_files(model, snapshot.name)
        record_absences(snapshot, files)
        if wanted := [name for name in SMALL_FILES if name in files and not (snapshot / name).exists()]:
            notice(f"downloading {', '.join(wanted)} of {model}")
            _fetch(model, wanted, snapshot.name)
    except CheckpointError as error:
        raise CheckpointError(
            f"the cached copy of {model} lacks {', '.join(absent)}, and the hub cannot complete it "
            f"({reason(error.__cause__ or error)}); start once with access to the hub, or give {snapshot} as the "
            "model to run it as it is"
        ) from error


def _list_files(repository: str, commit: str | None = None) -> list[str]:
    from huggingface_hub import HfApi

    with _hub_errors(repository):
        found = HfApi().model_info(repository, revision=commit, timeout=30)
        return [sibling.rfilename for sibling in found.siblings or []]


def _fetch(repository: str, names: list[str], commit: str | None = None) -> Path:
    """Returns the snapshot. The first file decides the commit, since a mirror's listing can be of another one."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(repository), ThreadPoolExecutor(8) as pool:
        first, *others = dict.fromkeys(names)
        snapshot = Path(hf_hub_download(repository, first, revision=commit)).parents[first.count("/")]
        list(pool.map(lambda name: hf_hub_download(repository, name, revision=snapshot.name), others))
    return snapshot


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{model} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise CheckpointError(f"{model} is not a folder, and cannot be downloaded: {reason(error)}") from error

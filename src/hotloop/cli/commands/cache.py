"""`hotloop cache` lists, clears, exports and imports the caches on disk."""

import os
import re
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from hotloop.cli.table import print_table
from hotloop.core import checks
from hotloop.core.files import cache_folder, locked
from hotloop.core.logging import notice, printable
from hotloop.core.sizes import format_bytes
from hotloop.device import kernel_cache, tuning
from hotloop.device.bundle import export_bundle, import_bundle
from hotloop.device.cpu.host import Host
from hotloop.offload import disk_store
from hotloop.offload import page_file as kv_file
from hotloop.weights.cache import packed_file, reclaim

# The folder may hold a user's own files too, so only these names are ever touched.
_NAMES = {
    "kv": disk_store.FILE_NAME,
    "weights": reclaim.FILE_NAME,
    "kernels": kernel_cache.FILE_NAME,
    "tuning": rf"{tuning.TABLE_NAME}\.(json|partial|lock)",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_subparsers(dest="action", metavar="ACTION").add_parser
    add("list", help="show each cache file with its size; the default")
    clear = add("clear", help="delete cached files to free disk space; downloaded models stay")
    clear.add_argument("kinds", nargs="*", metavar="CACHE", help=f"{', '.join(_NAMES)}; default: all of them")
    export = add("export", help="write the compiled kernels and the tuning tables to a bundle")
    for action in export, add("import", help="add the kernels and tuning tables of a trusted bundle"):
        action.add_argument("bundle", type=Path, metavar="FILE")


def main(flags: Namespace) -> None:
    match flags.action:
        case "clear":
            clear_caches([checks.choice("CACHE", kind, _NAMES) for kind in flags.kinds])
        case "export":
            notice(f"wrote {export_bundle(cache_folder(), flags.bundle)} to {flags.bundle}")
        case "import":
            notice(f"added {import_bundle(flags.bundle, cache_folder(), Host().processor_name())} to {cache_folder()}")
        case _:
            list_caches()


def _files(kind: str) -> Iterator[tuple[Path, os.stat_result]]:
    for path in sorted((cache_folder() / kind).glob("*")):
        if re.fullmatch(_NAMES[kind], path.name):
            with suppress(FileNotFoundError):
                yield path, path.lstat()


def list_caches() -> None:
    rows = []
    for kind, label_of in ("kv", kv_file.label_of), ("weights", packed_file.label_of), ("tuning", tuning.label_of):
        for path, status in _files(kind):
            if path.suffix != ".lock":
                label = ""
                with suppress(OSError), path.open("rb") as file:
                    label = reclaim.LABEL_READERS.get(path.suffix, label_of)(file)
                rows.append((kind, printable(label) or "stale or unfinished", status.st_mtime, status.st_size))
    if kernels := [status for path, status in _files("kernels") if path.suffix == ".kernel"]:
        written, size = max(status.st_mtime for status in kernels), sum(status.st_size for status in kernels)
        rows.append(("kernels", f"{len(kernels)} compiled kernels", written, size))
    print(f"{printable(str(cache_folder()))}: {format_bytes(sum(row[-1] for row in rows))}")
    if rows:
        table = [("cache", "holds", "modified", "size")]
        for kind, label, written, size in rows:
            table.append((kind, label, time.strftime("%Y-%m-%d %H:%M", time.localtime(written)), format_bytes(size)))
        print_table(table, text_columns=3)


def clear_caches(kinds: Sequence[str]) -> None:
    """Deletes those caches, or all. Running engines recompute the KV that they miss, and keep what they mapped."""
    freed = 0
    for kind in kinds or _NAMES:
        for path, status in _files(kind):
            try:
                disk_store.clear_file(path) if kind == "kv" else _remove_built(path)
                freed += status.st_size
            except TimeoutError:
                notice(f"{path} is being built, so it stays")
    notice(f"freed {format_bytes(freed)} in {cache_folder()}")


def _remove_built(path: Path) -> None:
    with locked(path, timeout=0):  # which deletes the lock as it ends
        if path.suffix != ".lock":
            path.unlink(missing_ok=True)

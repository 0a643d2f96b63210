"""Digests of hotloop's own code, which go into the keys of everything that it caches.

A digest covers some modules and every module of hotloop that they import. It leaves out docstrings, comments and
messages, so that rewording them invalidates nothing.
"""

import hashlib
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_MESSAGES_ONLY = {"hotloop.core.errors", "hotloop.core.logging"}
# Every start runs these, and parsing would take ten times as long. They rely on the way that ruff formats the code,
# and a test compares their results with the syntax tree of every module.
_IMPORT = re.compile(r"from (hotloop[\w.]*) import (\([^)]*|.*)")
_DOCSTRING = re.compile(r'(?<=:)(?:  #.*)?\n +"""[^"]*(?:"(?!"")[^"]*)*"""(?=\n)')
_MESSAGE = re.compile(r"\n( +)(raise \w+|warn|notice)\((?:\n(?:\1 .*\n)+\1\))?.*")
_COMMENT_LINE, _COMMENT = re.compile(r"\n *#.*"), re.compile(r'  #[^\n"]*(?=\n)')


def source_digest(*modules: str) -> bytes:
    """Returns a digest of these modules and all that they import. A module that does not exist is an error."""
    return hashlib.sha256(b"".join(_read(name)[0] for name in imported_by(modules))).digest()


def imported_by(modules: Iterable[str]) -> list[str]:
    """Lists these modules and every module of hotloop that they import, directly or through others."""
    found, pending = set(_MESSAGES_ONLY), list(modules)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += _read(name)[1]
    return sorted(found - _MESSAGES_ONLY)


def without_prose(source: str) -> str:
    """Returns the code of a module without its docstrings, comments, and the arguments of its errors and notices."""
    if source.startswith('"""'):
        source = source.split('"""', 2)[2]
    code = _COMMENT_LINE.sub("", _MESSAGE.sub(r"\n\1\2()", _DOCSTRING.sub("", source)))
    return _COMMENT.sub("", code)


def imports_in(source: str) -> list[str]:
    """Lists the modules of hotloop that a module's source imports."""
    modules = []
    for package, names in _IMPORT.findall(source):
        for name in re.findall(r"(?:^|[,(])\s*(\w+)", names) if _is_package(package) else [""]:
            modules.append(f"{package}.{name}" if name and _path(f"{package}.{name}") else package)
    return modules


@cache
def _read(module: str) -> tuple[bytes, list[str]]:
    # A kernel may be defined outside of hotloop, as those of tests and benchmarks are.
    outside = None if module.partition(".")[0] == "hotloop" else getattr(sys.modules.get(module), "__file__", None)
    if not (path := Path(outside) if outside else _path(module)):
        raise ModuleNotFoundError(f"there is no source for {module}, so nothing that it made can be cached")
    code = without_prose(path.read_text("utf-8"))
    return hashlib.sha256(code.encode()).digest(), imports_in(code)


def _is_package(module: str) -> bool:
    return (path := _path(module)) is not None and path.name == "__init__.py"


@cache
def _path(module: str) -> Path | None:
    stem = _ROOT / module.replace(".", "/")
    # The listing has each name in its true case, even where the file system ignores case.
    names = _listing(stem.parent)
    if f"{stem.name}.py" in names:
        return stem.with_suffix(".py")
    return stem / "__init__.py" if stem.name in names and "__init__.py" in _listing(stem) else None


@cache
def _listing(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.glob("*"))

"""Runs the examples in the README and the user pages, and checks the docs' links and flags."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from hotloop.compat.tables import LLAMA_SERVER, VLLM

from support import flag_tables
from support.checkpoints import REAL
from support.serving import Server

ROOT = Path(__file__).parents[2]
USER_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]

BLOCK = re.compile(r"^(?:<!-- (?P<mark>.*) -->\n)? *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z](?:[\w-]|\.(?=\d))*")
# The user pages name these flags of Ray, optimum-cli and llama.cpp's converter.
OTHER_PROGRAMS_FLAGS = {"--disable-usage-stats", "--weight-format", "--group-size", "--sym", "--ratio"}
OTHER_PROGRAMS_FLAGS |= {"--sentence-transformers-dense-modules"}
# `hotloop serve` takes these too, though its help does not list them.
PEER_FLAGS = {name for flag in (*VLLM, *LLAMA_SERVER) for name in flag.spellings()}


class Example(NamedTuple):
    language: str
    code: str
    is_slow: bool

    @property
    def starts_server(self):
        return self.code.startswith("hotloop serve")


def examples_of(page):
    """Returns the page's examples that can run here, with the smallest SmolLM2 in place of the others."""
    examples = []
    for block in BLOCK.finditer(page.read_text()):
        mark = block["mark"] or ""
        assert re.fullmatch(r"|slow|not run: .+", mark), f"{page.name} has the unknown mark {mark!r}"
        if block["language"] in ("python", "sh") and not mark.startswith("not run"):
            code = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", REAL, block["code"])
            examples.append(Example(block["language"], code, mark == "slow"))
    return examples


def page_cases():
    """Yields each page's examples as one case, and once more for the long suite if some of them are slow."""
    for page in USER_PAGES:
        examples = [example for example in examples_of(page) if not example.starts_server]
        if quick := [example for example in examples if not example.is_slow]:
            yield pytest.param(quick, id=page.name)
        if quick != examples:
            yield pytest.param(examples, id=f"{page.name}-all", marks=pytest.mark.long)


def server_cases():
    examples = {example for page in USER_PAGES for example in examples_of(page) if example.starts_server}
    for example in sorted(examples):
        arguments = shlex.split(example.code.replace("\\\n", ""))[2:]
        yield pytest.param(arguments, id=" ".join(arguments), marks=[pytest.mark.long] if example.is_slow else [])


def run_shell(code):
    """Runs the code in bash. Any command that fails, and any HTTP error, fails the test."""
    assert not re.search(r"pip install|hotloop serve|hotloop cache clear", code), f"mark this as not run:\n{code}"
    prelude = f"""
        set -euo pipefail
        hotloop() {{ {shlex.quote(sys.executable)} -m hotloop "$@"; }}
        curl() {{ command curl --fail-with-body "$@"; }}
    """
    done = subprocess.run(["bash", "-c", prelude + code], input="", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.strip(), f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("examples", list(page_cases()))
def test_the_examples_run(examples, request, tmp_path, monkeypatch):
    server = request.getfixturevalue("embed_server" if "embeddings.md" in request.node.name else "server")
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__main__"}
    for example in examples:
        code = example.code.replace("http://127.0.0.1:8000", server.url)
        assert set(re.findall(r"https?://[\w.:-]+", code)) <= {server.url}, "an example may call only the tests' server"
        if example.language == "python":
            exec(code, variables)
        else:
            run_shell(code)


@pytest.mark.parametrize("arguments", list(server_cases()))
def test_the_server_commands_start(arguments, server):
    if arguments == [REAL]:  # The shared server is this very command.
        assert server.send("/health").status == 200
    else:
        with Server(*arguments, "--host=127.0.0.1", "--port=0") as started:
            assert started.send("/health").status == 200


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Yields the file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def test_every_link_resolves():
    broken = [
        f"{page.relative_to(ROOT)} links to {os.path.relpath(target, ROOT)}#{anchor}"
        for page in ALL_PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_is_in_an_index():
    for index, folder in ("README.md", "docs"), ("docs/internals/README.md", "docs/internals"):
        listed = {target for target, _ in links_of(ROOT / index)} | {(ROOT / index).resolve()}
        assert {page.resolve() for page in (ROOT / folder).glob("*.md")} - listed == set()


def help_of(*command):
    return subprocess.check_output([sys.executable, "-m", "hotloop", *command, "--help"], text=True)


@pytest.fixture(scope="module")
def flags():
    """Returns the flags that each command's help defines. Those of `hotloop` itself are under the empty name."""
    helps = {"": help_of()}
    commands = re.findall(r"^    (\w+)  ", helps[""], re.MULTILINE)
    with ThreadPoolExecutor() as pool:
        helps |= zip(commands, pool.map(help_of, commands), strict=True)
    assert {"run", "serve", "cache"} <= helps.keys()
    definition = re.compile(r"^  (-.*?)(?:  |$)", re.MULTILINE)
    return {command: set(FLAG.findall(" ".join(definition.findall(text)))) for command, text in helps.items()}


def code_of(page):
    """Returns the page's inline code, and the lines of its code blocks."""
    blocks = [block["code"].replace("\\\n", "") for block in BLOCK.finditer(page.read_text())]
    return re.findall(r"`([^`]+)`", prose_of(page)) + "".join(blocks).splitlines()


def test_every_flag_is_in_the_docs(flags):
    def positive(names):
        return {name.replace("--no-", "--") for name in names}

    pages = [page for page in USER_PAGES if page != flag_tables.PAGE]  # That one lists other programs' flags.
    documented = {flag for page in pages for code in code_of(page) for flag in FLAG.findall(code)}
    assert positive(set().union(*flags.values())) - positive(documented) == set()


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_every_flag_in_the_docs_exists(page, flags):
    for code in code_of(page):
        named = {flag.replace("_", "-") for flag in FLAG.findall(code)}
        if command := re.match(r"hotloop +(\w*)", code):
            assert named <= flags[command[1]] | (PEER_FLAGS if command[1] == "serve" else set()), code
        elif code.startswith("--"):
            assert named <= OTHER_PROGRAMS_FLAGS.union(PEER_FLAGS, *flags.values()), code


def test_the_tables_of_flags_are_current():
    page = flag_tables.PAGE.read_text()
    assert len(flag_tables.SECTION.findall(page)) == len(flag_tables.TABLES)
    assert page == flag_tables.current_page(), "run `python tests/support/flag_tables.py`"

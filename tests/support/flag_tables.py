"""Generates the tables of flags in docs/switching.md. Run this file to write them again."""

import re
from itertools import groupby
from pathlib import Path

from hotloop.compat.tables import LLAMA_SERVER, VLLM

PAGE = Path(__file__).parents[2] / "docs/switching.md"
SECTION = re.compile(r"(<!-- the flags of (\S+), written by \S+ -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES = {"vLLM": VLLM, "llama-server": LLAMA_SERVER}


def describe(flag):
    """Names a flag by its main spelling and its short one. A refused flag also shows the values that pass."""
    short = next((name for name in flag.names if not name.startswith("--")), None)
    text = f"`{flag.names[0]}`" + (f" or `{short}`" if short else "")
    passing = [value for value in flag.neutral if value] if flag.row.verdict == "refused" else []
    if passing == ["true"]:
        return f"`--no-{flag.names[0][2:]}`"
    shown = ["its default" if len(value) > 20 else f"`{value}`" for value in passing]
    return f"{text} (except {', '.join(shown)})" if shown else text


def table(flags, verdict, heading):
    rows = {}
    for row, group in groupby(flags, lambda flag: flag.row):
        if row.verdict == verdict:
            if row.text != "Likewise":
                text = row.text if row.text.startswith("hotloop") else row.text[0].upper() + row.text[1:]
            rows.setdefault(text, []).extend(map(describe, group))
    lines = [f"| {', '.join(names)} | {text} |" for text, names in rows.items()]
    return "\n".join([f"| Flags | {heading} |", "|---|---|", *lines])


def section(flags):
    parts = [table(flags, "works", "In hotloop")]
    for verdict, heading in ("refused", "What to do"), ("ignored", "Why"):
        count = sum(flag.row.verdict == verdict for flag in flags)
        summary = f"<details><summary>The {count} flags that are {verdict}</summary>"
        parts += [summary, table(flags, verdict, heading), "</details>"]
    return "\n\n".join(parts) + "\n\n"


def current_page():
    return SECTION.sub(lambda found: found[1] + "\n" + section(TABLES[found[2]]) + found[3], PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())

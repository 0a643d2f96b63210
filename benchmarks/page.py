"""Writes the performance page: one table, one chart and the method."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

import matplotlib.pyplot as plt

OURS = "hotloop"
_COLOURS = "#c2410c", "#0e7490", "#64748b", "#a8b5c4"

_PAGE = """\
# Performance

Tokens per second on {machine}.
The host is shared, so absolute speeds drift by a third within minutes; trust the ratios.
Lower KL divergence is more accurate.
[Other measurements](measurements.md) cover serving, speculation, caches, start-up and the hardware's limits.

{table}

![Each engine's speed in each row, relative to llama.cpp](performance.png)

## Method

This command measures all of the above and writes this page:

```sh
python benchmarks/compare.py --llama-cpp BIN COMMIT --ik-llama-cpp BIN COMMIT --gguf FOLDER \\
    --openvino PYTHON FOLDER --text wiki.test.raw
```

- **Engines.** {versions}. Both forks are built for this processor, and each `BIN` holds `llama-batched-bench` and
  `llama-perplexity`. The first `FOLDER` holds `NAME-f16.gguf`, `NAME-Q8_0.gguf` and `NAME-Q4_0.gguf` for each model;
  q4 meets Q4_0, and q8 meets Q8_0. `PYTHON` has `openvino-genai`, and its `FOLDER` holds `NAME-q4` and `NAME-q8` from
  `optimum-cli export openvino`, with `--weight-format int4 --group-size 32 --sym --ratio 1.0` and `--weight-format
  int8`.
- **Settings.** Each peer's best setting in a row counts, and is named under its speed. llama.cpp is tried with flash
  attention on and off and with 8-bit KV, and never uses mmap. So is ik_llama.cpp, which always has `-rtr`. OpenVINO is
  tried paged, with 8-bit and 16-bit KV, and stateful. A setting is dropped if it is 30% behind after one round, or 10%
  after two. hotloop has its defaults, but guesses no tokens.
- **Speed.** The engines alternate for {rounds} rounds, each after a warm-up. A speed is the median. A ratio is the
  median of the rounds' ratios, with their range under it. Decode is 64 tokens, or 32 for each of 16 sequences.
  hotloop's time includes Python, sampling and detokenising; the forks' time has no sampling.
- **KL divergence** is from the f16 file's logits, with each engine's default KV format, over the second halves of the
  first eight 512-token chunks of the WikiText-2 test set (Merity et al., Salesforce Research, CC BY-SA). That text had
  no part in fitting hotloop's q4, or in choosing how to.
"""


class Row(NamedTuple):
    hub_id: str
    format: str
    work: str
    timed: dict[str, tuple[str, list[float]]]  # each engine's best setting, and its speed in each round
    divergence: dict[str, float]

    @property
    def model(self) -> str:
        return f"{self.hub_id.rpartition('/')[2].removesuffix('-Instruct').removesuffix('-instruct')} {self.format}"

    def speed(self, name: str) -> float:
        return median(self.timed[name][1])

    def ratios(self, name: str, base: str) -> list[float]:
        return [own / other for own, other in zip(self.timed[name][1], self.timed[base][1], strict=True)]


def table(rows: list[Row], names: list[str]) -> str:
    lines = [
        ["Model", "Work", *names, f"Against {names[1]}", "Against the best"],
        ["---"] * 2 + ["--:"] * (len(names) + 2),
    ]
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        settings = {name: f"<br><sub>{setting}</sub>" if setting else "" for name, (setting, _) in row.timed.items()}
        cells = [row.model, row.work, *(f"{row.speed(name):.1f}{settings[name]}" for name in names)]
        against = [row.ratios(OURS, name) for name in names[1:]]
        for ratios in against[0], min(against, key=median):
            cells.append(f"**{median(ratios):.2f}x**<br><sub>{min(ratios):.2f} to {max(ratios):.2f}</sub>")
        lines.append(cells)
        if not following or following.model != row.model:
            lines.append([row.model, "KL divergence", *(f"{row.divergence[name]:.4f}" for name in names), "", ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _chart(rows: list[Row], names: list[str], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(9, 6.4), layout="constrained")
    for place, (name, colour) in enumerate(zip(names, _COLOURS, strict=True)):
        ratios = [median(row.ratios(name, names[1])) for row in rows]
        bars = axes.barh([n + place * 0.2 for n in range(len(rows))], ratios, 0.19, color=colour, label=name)
        if name == OURS:
            axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=9)
    axes.set_yticks([n + 0.3 for n in range(len(rows))], [f"{row.model}\n{row.work}" for row in rows], fontsize=9)
    axes.set_xlabel(f"speed relative to {names[1]}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def write_page(path: Path, rows: list[Row], versions: dict[str, str], machine: str) -> None:
    """`versions` names hotloop, then the peer that all are compared with, then the others."""
    names = list(versions)
    peers = "; ".join(f"{name} {version}" for name, version in versions.items())
    rounds = len(rows[0].timed[OURS][1])
    path.write_text(_PAGE.format(machine=machine, table=table(rows, names), versions=peers, rounds=rounds))
    _chart(rows, names, path.with_suffix(".png"))

"""Writes the performance page: one table, one chart and the method."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

import matplotlib.pyplot as plt

OURS = "hotloop"
_COLOURS = "#c2410c", "#0e7490", "#64748b", "#a8b5c4"

_PAGE = """\
# Performance

This page compares hotloop with llama.cpp, ik_llama.cpp and OpenVINO GenAI. [Measurements](measurements.md) has latency,
more on accuracy, and how to time your own machine.

Speeds are in tokens per second, on {machine}.
The host is shared, so speeds drift by a third within minutes, and the ratios are more reliable than the speeds.
KL divergence measures how far a quantised model's predictions are from the 16-bit model's, so lower is better.

{table}

![Each engine's speed in each row, relative to llama.cpp](performance.png)

## Method

One command measures all of the above and writes this page:

<!-- not run: it needs the other engines -->
```sh
python benchmarks/compare.py --llama-cpp BIN COMMIT --ik-llama-cpp BIN COMMIT --gguf FOLDER \\
    --openvino PYTHON FOLDER --text wiki.test.raw
```

- **Engines.** The versions are {versions}.
  Both builds of llama.cpp are compiled for this processor, and each `BIN` holds `llama-batched-bench` and
  `llama-perplexity`. `PYTHON` has `openvino-genai` installed.
- **Weights.** q4 is compared with Q4_0, and q8 with Q8_0. The first `FOLDER` holds `NAME-f16.gguf`, `NAME-Q8_0.gguf`
  and `NAME-Q4_0.gguf` for each model. The second holds `NAME-q4` and `NAME-q8` from `optimum-cli export openvino`,
  with `--weight-format int4 --group-size 32 --sym --ratio 1.0` and `--weight-format int8`.
- **Settings.** hotloop has its defaults, but no speculative decoding. Each peer gets its best setting in each row,
  which is shown under its speed. Both builds of llama.cpp are tried with flash attention on and off and with 8-bit KV,
  and never use mmap. ik_llama.cpp always has `-rtr`. OpenVINO is tried stateful, and paged with 8-bit and 16-bit KV.
  A setting is dropped if it is 30% behind after one round, or 10% after two, and only the best goes on after three.
- **Speed.** The engines stay loaded, and take turns for {rounds} rounds. A speed is the median of the rounds.
  A ratio is the median of the rounds' own ratios, with their range under it. Decode generates 64
  tokens, or 32 for each of 16 sequences. hotloop's time includes Python, sampling and detokenising, while the time of
  llama.cpp and ik_llama.cpp includes no sampling.
- **KL divergence** is measured from the f16 file's logits, with each engine's default KV format. It covers the second
  halves of the first eight 512-token chunks of the WikiText-2 test set (Merity et al., Salesforce Research, CC BY-SA).
  That text played no part in calibrating hotloop's q4, or in designing the calibration.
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

    def ratio(self, name: str, base: str) -> float:
        return median(self.round_ratios(name, base))

    def round_ratios(self, name: str, base: str) -> list[float]:
        return [own / other for own, other in zip(self.timed[name][1], self.timed[base][1], strict=True)]


def table(rows: list[Row], names: list[str]) -> str:
    lines = [
        ["Model", "Work", *names, f"Against {names[1]}", "Against the fastest peer"],
        ["---"] * 2 + ["--:"] * (len(names) + 2),
    ]
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        settings = {name: f"<br><sub>{setting}</sub>" if setting else "" for name, (setting, _) in row.timed.items()}
        cells = [row.model, row.work, *(f"{row.speed(name):.1f}{settings[name]}" for name in names)]
        for peer in names[1], min(names[1:], key=lambda name: row.ratio(OURS, name)):
            rounds = row.round_ratios(OURS, peer)
            cells.append(f"**{median(rounds):.2f}x**<br><sub>{min(rounds):.2f} to {max(rounds):.2f}</sub>")
        lines.append(cells)
        if not following or following.model != row.model:
            lines.append([row.model, "KL divergence", *(f"{row.divergence[name]:.4f}" for name in names), "", ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _chart(rows: list[Row], names: list[str], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(9, 6.4), layout="constrained")
    for place, (name, colour) in enumerate(zip(names, _COLOURS, strict=True)):
        ratios = [row.ratio(name, names[1]) for row in rows]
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
    counts = [len(row.timed[OURS][1]) for row in rows]
    rounds = f"{min(counts)} to {max(counts)}"
    path.write_text(_PAGE.format(machine=machine, table=table(rows, names), versions=peers, rounds=rounds))
    _chart(rows, names, path.with_suffix(".png"))

"""Runs llama.cpp's own tools on GGUF files of the same model."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from hotloop.engine.measure import Work

CHUNKS, CHUNK_TOKENS = 8, 512
SETTINGS = "-fa on", "-fa off", "-fa off -ctk q8_0"  # which is fastest depends on the work and the processor


@dataclass(frozen=True)
class LlamaCpp:
    binaries: Path
    threads: int

    def _run(self, tool: str, gguf: Path, *flags: object) -> subprocess.CompletedProcess[str]:
        command = [str(part) for part in (self.binaries / tool, "-m", gguf, "-t", self.threads, *flags)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        return done

    def speed(self, gguf: Path, work: Work, setting: str) -> float:
        """It decodes faster without mmap, and warms decode up with one token only, so a first run is dropped."""
        flags = *setting.split(), "--load-mode", "none"
        if work.sequences > 1:
            sizes = "-c", 2 * work.sequences * work.prompt, "-npp", work.prompt, "-ntg", work.steps
            done = self._run(
                "llama-batched-bench", gguf, *sizes, "-npl", work.sequences, *flags, "--output-format", "jsonl"
            )
            return float(re.search(r'"speed_tg": ([\d.]+)', done.stdout + done.stderr)[1])
        if work.steps:
            sizes = "-p", 0, "-n", work.steps, "-d", work.prompt if work.prompt > 1 else 0, "-r", 2
        else:
            sizes = "-p", work.prompt, "-n", 0, "-r", 1
        return json.loads(self._run("llama-bench", gguf, *sizes, *flags, "-o", "json").stdout)[0]["samples_ts"][-1]

    def save_logits(self, gguf: Path, text: Path, logits: Path) -> None:
        self._run(
            "llama-perplexity", gguf, "-f", text, "-c", CHUNK_TOKENS, "--chunks", CHUNKS, "--kl-divergence-base", logits
        )

    def divergence(self, gguf: Path, logits: Path) -> float:
        done = self._run(
            "llama-perplexity", gguf, "-c", CHUNK_TOKENS, "--kl-divergence-base", logits, "--kl-divergence"
        )
        return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", done.stdout + done.stderr)[1])

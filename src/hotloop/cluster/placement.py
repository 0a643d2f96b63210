"""Works out what each replica reserves from Ray, and whether there is room for them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TypeAlias

from hotloop.config import EngineOptions
from hotloop.core.errors import DeviceError, InputError
from hotloop.device.select import choose_target

Nodes: TypeAlias = Sequence[Mapping[str, float]]  # each one's free resources, under Ray's names


@dataclass(frozen=True)
class Share:
    """Of one replica. All of it is on one node."""

    options: EngineOptions
    cpus: int
    gpus: int

    @property
    def _needs(self) -> dict[str, int]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def __str__(self) -> str:
        return _listed(self._needs)

    def room(self, nodes: Nodes) -> int:
        """For how many replicas."""
        return sum(min(int(node.get(name, 0)) // need for name, need in self._needs.items()) for node in nodes)

    def shortage(self, count: int, nodes: Nodes) -> str:
        free = {name: sum(int(node.get(name, 0)) for node in nodes) for name in self._needs}
        room = f"Ray has {_listed(free)} free, which is room for {self.room(nodes)} of {count} replicas"
        return f"{room}: each needs {self} on one node"


def _listed(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts.items())


def may_use_gpus(options: EngineOptions) -> bool:
    if options.device.startswith("cuda:"):
        raise InputError("Ray chooses each replica's GPUs; use --device cuda, with CUDA_VISIBLE_DEVICES", "device")
    return _needs_gpus(options) or (options.device == "auto" and not options.target and bool(find_spec("cuda")))


def _needs_gpus(options: EngineOptions) -> bool:
    return options.device == "cuda" or (options.device == "auto" and choose_target(options.target).is_gpu)


def share_for(options: EngineOptions, least: int, most: int, nodes: Nodes) -> Share:
    """Unless they are given, threads are as many as leave room for the `most` replicas."""
    ranks = options.ranks
    if _needs_gpus(options) or (may_use_gpus(options) and any(node.get("GPU") for node in nodes)):
        threads = options.threads or 1
        share, remedy = Share(replace(options, threads=threads), threads * ranks, ranks), "or use --device cpu"
    else:
        widest = min(1024, max((int(node.get("CPU", 0)) for node in nodes), default=0) // ranks)
        counts = [options.threads] if options.threads else range(max(widest, 1), 0, -1)
        device = "cpu" if options.device == "auto" else options.device
        shares = [Share(replace(options, device=device, threads=count), count * ranks, 0) for count in counts]
        share, remedy = next((s for s in shares if s.room(nodes) >= most), shares[-1]), "or --threads"
        together = min(most, max((share.room([node]) for node in nodes), default=1))
        share = replace(share, options=replace(share.options, neighbours=max(0, together - 1)))
    if share.room(nodes) < least:
        raise DeviceError(f"{share.shortage(least, nodes)}; lower --replicas {remedy}")
    return share

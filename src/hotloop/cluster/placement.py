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
class Reservation:
    """The CPUs and GPUs of one replica, all on one node, and the engine options that go with them."""

    options: EngineOptions
    cpus: int
    gpus: int

    @property
    def _needs(self) -> dict[str, int]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def __str__(self) -> str:
        return _listed(self._needs)

    def room(self, nodes: Nodes) -> int:
        """Returns how many replicas fit on those nodes."""
        return sum(min(int(node.get(name, 0)) // need for name, need in self._needs.items()) for node in nodes)

    def shortage(self, count: int, nodes: Nodes) -> str:
        """Describes why `count` replicas do not fit."""
        free = {name: sum(int(node.get(name, 0)) for node in nodes) for name in self._needs}
        room = f"Ray has {_listed(free)} free, which is room for {self.room(nodes)} of {count} replicas"
        return f"{room}: each needs {self} on one node"


def _listed(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count} {name}{'' if count == 1 else 's'}" for name, count in counts.items())


def may_use_gpus(options: EngineOptions) -> bool:
    """Returns whether replicas would take GPUs if Ray had some."""
    if options.device.startswith("cuda:"):
        raise InputError("Ray chooses each replica's GPUs; use --device cuda, with CUDA_VISIBLE_DEVICES", "device")
    return _needs_gpus(options) or (options.device == "auto" and not options.target and bool(find_spec("cuda")))


def _needs_gpus(options: EngineOptions) -> bool:
    return options.device == "cuda" or (options.device == "auto" and choose_target(options.target).is_gpu)


def estimate_free(totals: Nodes, free: Mapping[str, float]) -> Nodes:
    """Spreads the cluster's free resources over its nodes, the largest first. Ray publishes only their sum."""
    left, nodes = dict(free), []
    for total in sorted(totals, key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)), reverse=True):
        nodes.append({name: min(amount, left.get(name, 0)) for name, amount in total.items()})
        left = {name: amount - nodes[-1].get(name, 0) for name, amount in left.items()}
    return nodes


def reservation_for(options: EngineOptions, min_replicas: int, max_replicas: int, nodes: Nodes) -> Reservation:
    """Returns what each replica reserves. By default it gets as many threads as leave room for `max_replicas`."""
    ranks = options.ranks
    if _needs_gpus(options) or (may_use_gpus(options) and any(node.get("GPU") for node in nodes)):
        threads = options.threads or 1
        chosen, remedy = Reservation(replace(options, threads=threads), threads * ranks, ranks), "or use --device cpu"
    else:
        widest = min(1024, max((int(node.get("CPU", 0)) for node in nodes), default=0) // ranks)
        counts = [options.threads] if options.threads else range(max(widest, 1), 0, -1)
        device = "cpu" if options.device == "auto" else options.device
        sizes = [Reservation(replace(options, device=device, threads=count), count * ranks, 0) for count in counts]
        chosen, remedy = next((size for size in sizes if size.room(nodes) >= max_replicas), sizes[-1]), "or --threads"
        together = min(max_replicas, max((chosen.room([node]) for node in nodes), default=1))
        chosen = replace(chosen, options=replace(chosen.options, neighbours=max(0, together - 1)))
    if chosen.room(nodes) < min_replicas:
        raise DeviceError(f"{chosen.shortage(min_replicas, nodes)}; lower --replicas {remedy}")
    return chosen

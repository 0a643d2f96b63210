"""The options of `hotloop serve` for replicas."""

from dataclasses import dataclass, fields

from hotloop.core import checks
from hotloop.core.errors import InputError

ROUTINGS = "prefix", "round-robin"
_MAX_REPLICAS = 4096


@dataclass(frozen=True)
class ClusterOptions:
    replicas: int | None = None  # None is one engine, and no Ray
    ray_address: str | None = None
    routing: str = "prefix"
    max_replicas: int | None = None
    target_requests: int = 16
    scale_down_seconds: float = 300.0

    def __post_init__(self) -> None:
        if self.replicas is None:
            for field in fields(self):
                if getattr(self, field.name) != field.default:
                    raise InputError(f"--{field.name.replace('_', '-')} needs --replicas", field.name)
            return
        checks.integer("replicas", self.replicas, 1, _MAX_REPLICAS)
        if self.max_replicas is not None:
            checks.integer("max_replicas", self.max_replicas, self.replicas, _MAX_REPLICAS)
        checks.choice("routing", self.routing, ROUTINGS)
        checks.integer("target_requests", self.target_requests, 1)
        checks.number("scale_down_seconds", self.scale_down_seconds, 0, 1e6)

    @property
    def least(self) -> int:
        return self.replicas or 1

    @property
    def most(self) -> int:
        return self.max_replicas or self.least

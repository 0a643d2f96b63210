"""The options of `hotloop serve` for replicas."""

from dataclasses import dataclass, fields

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.core.options import Options, option

_MAX_REPLICAS = 4096


@dataclass(frozen=True)
class ClusterOptions(Options):
    """How many replicas serve a model, and how requests reach them. Without `replicas`, Ray is not used."""

    replicas: int | None = option(None, "data parallelism: serve this many copies of the model", 1, _MAX_REPLICAS)
    ray_address: str | None = option(None, "HOST:PORT or auto, to join a Ray cluster; default: start a local one")
    routing: str = option("prefix", "load balancing: prefix-cache-aware, or in turn", choices=("prefix", "round-robin"))
    max_replicas: int | None = option(None, "autoscale up to this many replicas; default: no scaling", 1, _MAX_REPLICAS)
    target_requests: int = option(16, "open requests per replica that autoscaling aims at", 1)
    scale_down_seconds: float = option(300.0, "how long autoscaling keeps spare replicas", 0, 1e6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replicas is None:
            for field in fields(self):
                if getattr(self, field.name) != field.default:
                    raise InputError(f"--{field.name.replace('_', '-')} needs --replicas", field.name)
        elif self.max_replicas is not None:
            checks.integer("max_replicas", self.max_replicas, self.replicas, _MAX_REPLICAS)

    @property
    def min_count(self) -> int:
        return self.replicas or 1

    @property
    def max_count(self) -> int:
        return self.max_replicas or self.min_count

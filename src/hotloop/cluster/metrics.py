"""The metrics of all replicas as one page, with the front door's own."""

from collections.abc import Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from hotloop.cluster.balancer import Balancer
from hotloop.server.metrics import count_answers


class _Labelled(Collector):
    def __init__(self, registry: CollectorRegistry, replica: str) -> None:
        self._registry, self._label = registry, {"replica": replica}

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [sample._replace(labels=sample.labels | self._label) for sample in family.samples]
            yield family


def labelled(registry: CollectorRegistry, replica: str) -> bytes:
    return generate_latest(_Labelled(registry, replica))


class FrontMetrics:
    def __init__(self, balancer: Balancer) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self.answers = count_answers(registry)
        self.retries = Counter("hotloop:retries", "Times that a request went to another replica.", registry=registry)
        replicas = Gauge("hotloop:replicas", "Replicas that take requests.", registry=registry)
        replicas.set_function(lambda: len(balancer.replicas))
        ProcessCollector(registry=registry)

    def merged_with(self, pages: Iterable[bytes]) -> bytes:
        """Prometheus wants each family in one place. They are cut apart as text, since parsing is slow."""
        families: dict[bytes, list[bytes]] = {}
        for page in generate_latest(self._registry), *pages:
            for family in (b"\n" + page.rstrip(b"\n")).split(b"\n# HELP ")[1:]:
                description, kind, *samples = family.split(b"\n", 2)
                families.setdefault(kind, [b"# HELP " + description, kind]).extend(samples)
        return b"".join(line + b"\n" for lines in families.values() for line in lines)

"""Joins the replicas' Prometheus metrics and the router's own into one page."""

import re
from collections.abc import Callable, Mapping

from prometheus_client import Counter, Gauge

from hotloop.server.metrics import ProcessMetrics

_RESPONSE_COUNTS = re.compile(rb"\nhttp_requests_total.*")
_WITH_LABELS, _WITHOUT_LABELS = re.compile(rb"\n([\w:]+)\{"), re.compile(rb"\n([\w:]+) ")


class RouterMetrics(ProcessMetrics):
    """What the router counts itself."""

    def __init__(self, count_replicas: Callable[[], int], shares: bool) -> None:
        super().__init__(shares)
        registry = self._shared
        self.retries = Counter("hotloop:retries", "Times that a request went to another replica.", registry=registry)
        Gauge("hotloop:replicas", "Replicas that take requests.", registry=registry).set_function(count_replicas)

    def merged_with(self, pages: Mapping[str, bytes]) -> bytes:
        """Adds each replica's page, under a `replica` label.

        Prometheus wants each family in one place. Pages are cut apart as text, since parsing them is slow.
        """
        families: dict[bytes, list[bytes]] = {}
        for page in self._shared_page(), *map(_labelled, pages, pages.values()):
            for family in (b"\n" + page.rstrip(b"\n")).split(b"\n# HELP ")[1:]:
                description, kind, *samples = family.split(b"\n", 2)
                families.setdefault(kind, [b"# HELP " + description, kind]).extend(samples)
        return b"".join(line + b"\n" for lines in families.values() for line in lines)


def _labelled(replica: str, page: bytes) -> bytes:
    """Labels every sample. The replica's count of responses is left out, since the router counts them too."""
    page = _WITH_LABELS.sub(rb'\n\1{replica="%b",' % replica.encode(), _RESPONSE_COUNTS.sub(b"", page))
    return _WITHOUT_LABELS.sub(rb'\n\1{replica="%b"} ' % replica.encode(), page)

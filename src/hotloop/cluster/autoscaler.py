"""Decides how many replicas there should be, from the number of open requests."""

import math
from collections import deque
from statistics import fmean

from hotloop.cluster.options import ClusterOptions

_WINDOW_SAMPLES, _SCALE_UP_SECONDS = 5, 3


class Autoscaler:
    """Aims at `target_requests` open requests per replica, and acts only on a need that has lasted."""

    def __init__(self, options: ClusterOptions) -> None:
        self._options, self._count = options, options.min_count
        self._samples: deque[int] = deque(maxlen=_WINDOW_SAMPLES)
        self._last_enough = self._last_needed = 0.0  # when there last were not too few replicas, and not too many

    def update(self, open_requests: int, now: float) -> int:
        """Takes a sample, about once a second, and returns the number of replicas. `now` counts from the start."""
        options = self._options
        self._samples.append(open_requests)
        needed = math.ceil(fmean(self._samples) / options.target_requests)
        needed = min(max(needed, options.min_count), options.max_count)
        if needed <= self._count:
            self._last_enough = now
        if needed >= self._count:
            self._last_needed = now
        if now - self._last_enough > _SCALE_UP_SECONDS or now - self._last_needed > options.scale_down_seconds:
            self._count, self._last_enough, self._last_needed = needed, now, now
        return self._count

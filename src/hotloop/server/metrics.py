"""Prometheus metrics, under vLLM's names wherever it has one, so that its dashboards and routers work."""

import time
from collections.abc import Iterator
from functools import cache, partial

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.engine.client import EngineCoreClient
from hotloop.engine.request import EngineOutput, EngineRequest, PoolingRequest, Request
from hotloop.engine.stats import TenantStats

_SECONDS = [scale * step for scale in (1e-3, 0.01, 0.1, 1, 10, 100) for step in (1, 1.5, 2.5, 4, 6)] + [1000, 3600]
_COUNTS = [scale * step for scale in (1, 10, 100, 1000, 10_000, 100_000) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of an answer.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "From reaching the engine to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens generated for a request.",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
    "request_params_n": "Choices asked for.",
    "request_params_max_tokens": "The most tokens that a choice may have.",
}


class ProcessMetrics:
    """What a server and a router both measure: their own process, and the HTTP responses that it sends.

    Every tenant's requests move these figures, so they are shown only if `shares`.
    """

    def __init__(self, shares: bool) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._shares = shares
        self._shared = shared = CollectorRegistry()
        self.responses = Counter("http_requests", "Answers sent.", ["handler", "method", "status"], registry=shared)
        ProcessCollector(registry=shared)

    def _shared_page(self) -> bytes:
        return generate_latest(self._shared) if self._shares else b""


class Metrics(ProcessMetrics):
    """A server's metrics. A tenant is shown its own requests, and with `shares` the use of what all share too."""

    def __init__(self, engine: EngineCoreClient, model: str, shares: bool) -> None:
        super().__init__(shares)
        ProcessCollector(namespace="hotloop_engine", pid=lambda: engine.pid, registry=self._shared)
        self.of = cache(partial(TenantMetrics, engine, {"model_name": model, "engine": "0"}, shares))

    def page(self, tenant: bytes) -> bytes:
        """Returns what `/metrics` shows to that tenant."""
        return generate_latest(self.of(tenant).registry) + self._shared_page()


class TenantMetrics(Collector):
    """The metrics of one tenant's requests."""

    def __init__(self, engine: EngineCoreClient, labels: dict[str, str], shares: bool, tenant: bytes) -> None:
        self._engine, self._labels, self._shares, self._tenant = engine, labels, shares, tenant
        self.registry = registry = CollectorRegistry()
        self.histograms: dict[str, Histogram] = {}
        for name, text in _HISTOGRAMS.items():
            buckets = _SECONDS if name.endswith("seconds") else _COUNTS
            histogram = Histogram(f"vllm:{name}", text, labels, buckets=buckets, registry=registry)
            self.histograms[name] = histogram.labels(**labels)
        prompt = Counter("vllm:prompt_tokens", "Prompt tokens, cached or not.", labels, registry=registry)
        generated = Counter("vllm:generation_tokens", "Generated tokens.", labels, registry=registry)
        self.prompt_tokens, self.generation_tokens = prompt.labels(**labels), generated.labels(**labels)
        ended = Counter("vllm:request_success", "Choices that ended.", [*labels, "finished_reason"], registry=registry)
        self.ended = {why: ended.labels(**labels, finished_reason=why) for why in ("stop", "length", "abort", "error")}
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that come from the engine's latest report."""
        stats = self._engine.stats
        own, (fast, slow) = stats.tenants.get(self._tenant) or TenantStats(), stats.tiers
        found = own.fast_hits, own.slow_hits
        gauges: dict[str, tuple[float, str]] = {
            "num_requests_running": (own.running, "Sequences that take part in steps."),
            "num_requests_waiting": (own.waiting, "Sequences that have not started, or were preempted."),
        }
        if self._shares:
            gauges["kv_cache_usage_perc"] = stats.fullness, "The share of the fast tier that sequences hold, 0 to 1."
            gauges["gpu_cache_usage_perc"] = stats.fullness, "The older name of kv_cache_usage_perc."
        counters = {
            "prefix_cache_queries": (own.queried_tokens, "Prompt tokens looked up."),
            "prefix_cache_hits": (sum(found), "Prompt tokens found in either tier."),
            "num_preemptions": (own.swaps + own.recomputations, "Sequences swapped out or dropped to make room."),
            "spec_decode_num_drafts": (own.drafts, "Times that a sequence took a draft into a step."),
            "spec_decode_num_draft_tokens": (own.drafted, "Tokens drafted."),
            "spec_decode_num_accepted_tokens": (own.accepted, "Draft tokens that were accepted."),
        }
        for kind, table in (GaugeMetricFamily, gauges), (CounterMetricFamily, counters):
            for name, (value, text) in table.items():
                family = kind(f"vllm:{name}", text, labels=[*self._labels])
                family.add_metric([*self._labels.values()], value)
                yield family
        sizes = "block_size", "num_gpu_blocks", "num_cpu_blocks"
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache.", labels=sizes)
        config.add_metric([str(PAGE_TOKENS), str(fast.total), str(slow.total)], 1)
        blocks = GaugeMetricFamily("hotloop:kv_blocks", "Blocks of each tier.", labels=["tier", "state"])
        hits = CounterMetricFamily("hotloop:prefix_cache_hits", "Prompt tokens found in each tier.", labels=["tier"])
        for tier, usage, tokens in zip(("fast", "slow"), stats.tiers, found, strict=True):
            hits.add_metric([tier], tokens)
            for state in "free", "cached", "held":
                blocks.add_metric([tier, state], getattr(usage, state))
        yield from (config, blocks, hits) if self._shares else (config, hits)
        text = "Prompt tokens that were computed rather than found in the cache, counted step by step."
        yield CounterMetricFamily("hotloop:prompt_tokens_computed", text, own.prompt_tokens_computed)


class Timeline:
    """Measures the latencies and lengths of one of the engine's requests, from its outputs."""

    def __init__(self, metrics: TenantMetrics, request: EngineRequest, arrived: float) -> None:
        self._metrics, self._request, self._arrived, self._submitted = metrics, request, arrived, time.monotonic()
        self._queued = self._latest = self.first_token = 0.0
        self._lengths: dict[int, int] = {}  # These are keyed by choice.
        self._longest, self._unfinished = 0, request.params.n

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._metrics.histograms[name].observe(value)

    def update(self, output: EngineOutput) -> None:
        metrics, now = self._metrics, time.monotonic()
        for delta in output.deltas:
            self._lengths[delta.index] = self._lengths.get(delta.index, 0) + len(delta.token_ids)
            if delta.finish_reason:
                metrics.ended[delta.finish_reason].inc()
        metrics.generation_tokens.inc(sum(len(delta.token_ids) for delta in output.deltas))
        before, self._longest = self._longest, max(self._lengths.values())
        if output.prompt:
            self.first_token, self._queued = now, output.prompt.queued_seconds
            metrics.prompt_tokens.inc(len(self._request.tokens))
            self._observe(time_to_first_token_seconds=now - self._arrived)
        else:  # Quick steps share a report, so its time is divided among them.
            for _ in range(steps := self._longest - before):
                self._observe(inter_token_latency_seconds=(now - self._latest) / steps)
        self._latest, self._unfinished = now, output.unfinished

    def end(self) -> None:
        """Records the request's totals, or counts its unfinished choices as aborted."""
        request = self._request
        if self._unfinished:
            self._metrics.ended["abort"].inc(self._unfinished)
            return
        decode, started = self._latest - self.first_token, self._submitted + self._queued
        self._observe(
            e2e_request_latency_seconds=self._latest - self._arrived,
            request_queue_time_seconds=self._queued,
            request_prefill_time_seconds=self.first_token - started,
            request_decode_time_seconds=decode,
            request_inference_time_seconds=self._latest - started,
            request_time_per_output_token_seconds=decode / max(self._longest - 1, 1),
            request_prompt_tokens=len(request.tokens),
            request_generation_tokens=sum(self._lengths.values()),
            request_max_num_generation_tokens=self._longest,
            request_params_n=request.params.n,
            request_params_max_tokens=request.max_tokens,
        )


class PoolingTimeline:
    """Measures a request to embed or score. Each of its texts counts as a choice."""

    first_token = 0.0

    def __init__(self, metrics: TenantMetrics, request: PoolingRequest, arrived: float) -> None:
        self._metrics, self._texts, self._arrived, self._submitted = metrics, request.texts, arrived, time.monotonic()
        self._done, self._queued, self._latest = 0, 0.0, 0.0

    def update(self, output: EngineOutput) -> None:
        metrics, done = self._metrics, len(self._texts) - output.unfinished
        for text in self._texts[self._done : done]:
            metrics.histograms["request_prompt_tokens"].observe(len(text) // 4)
        metrics.prompt_tokens.inc(sum(map(len, self._texts[self._done : done])) // 4)
        metrics.ended["stop"].inc(done - self._done)
        self._done, self._latest = done, time.monotonic()
        if output.prompt:
            self._queued = output.prompt.queued_seconds

    def end(self) -> None:
        if unfinished := len(self._texts) - self._done:
            self._metrics.ended["abort"].inc(unfinished)
            return
        histograms = self._metrics.histograms
        histograms["e2e_request_latency_seconds"].observe(self._latest - self._arrived)
        histograms["request_queue_time_seconds"].observe(self._queued)
        histograms["request_inference_time_seconds"].observe(self._latest - self._submitted - self._queued)


def timeline_of(metrics: TenantMetrics, request: Request, arrived: float) -> Timeline | PoolingTimeline:
    if isinstance(request, PoolingRequest):
        return PoolingTimeline(metrics, request, arrived)
    return Timeline(metrics, request, arrived)

"""Steps that are bounded in time, and equal shares for tenants, on a made-up clock."""

from types import SimpleNamespace

import pytest

from hotloop.abi.batch import Sampled
from hotloop.engine import core

from support.scheduling import EVEN_KEYS, Rig, endless, prompt


class TimedRig(Rig):
    """A step takes what it would on two cores: a fixed time for the weights, and more for deeper tokens."""

    def __init__(self, monkeypatch, unit_seconds=1e-3, **options):
        super().__init__(**{"pages": 600, "tokens": 512, "max_num_seqs": 16} | options)
        self.now, self.times, self._unit_seconds = 0.0, [], unit_seconds
        monkeypatch.setattr(core, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def run(self, batch):
        chunks = zip(batch.sequences[::3], batch.sequences[1::3], strict=True)
        work = sum(count * (1 + (start + count / 2) / EVEN_KEYS) for start, count in chunks)
        self.times.append((6 + work) * self._unit_seconds)
        self.now += self.times[-1]
        self.batches.append(list(batch.sequences[1::3]))
        return [Sampled(1) for _ in range(batch.sample_count)]

    def steps_until(self, condition, most=2000):
        for steps in range(most):
            if condition():
                return steps
            self.core.step()
        raise AssertionError("it never happened")


def test_a_prompt_alone_goes_in_whole_chunks(monkeypatch):
    rig = TimedRig(monkeypatch)
    request = rig.add(prompt(4096))
    rig.steps_until(lambda: request.deltas)
    assert rig.batches == [[512]] * 8


@pytest.mark.parametrize("unit_seconds", [2e-4, 1e-3, 0.05])
def test_a_long_prompt_holds_a_stream_up_for_a_small_part_of_its_time(monkeypatch, unit_seconds):
    alone = TimedRig(monkeypatch, unit_seconds)
    request = alone.add(prompt(4096))
    alone.steps_until(lambda: request.deltas)

    rig = TimedRig(monkeypatch, unit_seconds)
    stream = endless(rig, prompt(9, 5), 5000)
    rig.core.step()
    request = rig.add(prompt(4096))
    steps = rig.steps_until(lambda: request.deltas)
    assert len(stream.deltas) == steps + 1
    assert max(rig.times) < alone.now / 40 and rig.now < 1.35 * alone.now


def test_steps_stay_whole_if_they_are_quick_or_nobody_waits(monkeypatch):
    for unit_seconds, interactive in (1e-6, True), (1e-3, False):
        rig = TimedRig(monkeypatch, unit_seconds)
        endless(rig, prompt(9, 5), 5000).interactive = interactive
        rig.core.step()
        request = rig.add(prompt(4096))
        request.interactive = interactive
        assert rig.steps_until(lambda: request.deltas) == 9  # noqa: B023


@pytest.mark.parametrize("others", [0, 100])
def test_short_prompts_pass_long_ones(monkeypatch, others):
    rig = TimedRig(monkeypatch)
    first = rig.add(prompt(4000))
    for number in range(others):
        rig.add(prompt(3000, 2), salt=b"%d" % number)
    rig.core.step()
    short = [rig.add(prompt(3, start)) for start in range(8)]
    assert rig.steps_until(lambda: all(request.deltas for request in short)) == 1
    assert rig.times[-1] < rig.times[0] / 3
    middling = rig.add(prompt(400, 9))
    rig.steps_until(lambda: middling.deltas)
    assert not first.deltas


def test_a_long_prompt_that_is_mostly_cached_counts_as_short(monkeypatch):
    rig = TimedRig(monkeypatch)
    earlier = rig.add(prompt(3000, 7))
    rig.steps_until(lambda: earlier.deltas)
    rig.add(prompt(4000))
    rig.core.step()
    follow_up = rig.add(prompt(3020, 7))
    assert rig.steps_until(lambda: follow_up.deltas) <= 2


def test_short_prompts_never_starve_long_ones(monkeypatch):
    rig = TimedRig(monkeypatch)
    long = [rig.add(prompt(2000, start)) for start in range(3)]

    def flood():
        for _ in range(4):
            rig.add(prompt(30, 9), salt=b"%d" % len(rig.requests))
        return all(request.deltas for request in long)

    assert rig.steps_until(flood) < 200


def test_a_short_prompt_does_not_pass_a_more_urgent_one(monkeypatch):
    rig = TimedRig(monkeypatch)
    urgent, short = rig.add(prompt(2048), priority=-1), rig.add(prompt(3, 2))
    rig.steps_until(lambda: urgent.deltas)
    assert not short.deltas


@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"pages": 12}], ids=str)
@pytest.mark.parametrize("n", [1, 8])
def test_priority_gives_no_tenant_more_than_its_share(monkeypatch, limit, n):
    rig = TimedRig(monkeypatch, **limit)
    stream = endless(rig, prompt(9), 200, tenant=b"b")
    rig.core.step()
    for start in range(20):
        endless(rig, prompt(40, start), 200, n=n, priority=-1, tenant=b"a")
    assert rig.steps_until(lambda: len(stream.deltas) == 81) == 80
    late = endless(rig, prompt(9), 5, priority=9, tenant=b"c")
    assert rig.steps_until(lambda: not late.unfinished) == 5


def test_busy_tenants_get_equal_numbers_of_seats(monkeypatch):
    rig = TimedRig(monkeypatch, max_num_seqs=12)
    for tenant in b"a", b"b", b"c":
        for start in range(20):
            endless(rig, prompt(5, start), 200, tenant=tenant)
        rig.core.step()
    assert [len(queue.running) for queue in rig.scheduler.queues.tenants.values()] == [4, 4, 4]
    preemptions = rig.total("recomputations")
    rig.steps_until(lambda: rig.core.steps == 100)
    assert rig.total("recomputations") == preemptions


@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"pages": 20}], ids=str)
def test_tenants_take_turns_if_only_one_fits(monkeypatch, limit):
    rig = TimedRig(monkeypatch, **limit)
    requests = [endless(rig, prompt(350), 280, tenant=tenant) for tenant in (b"a", b"b", b"c")]
    rig.steps_until(lambda: all(len(request.deltas) >= 128 for request in requests))
    assert all(request.unfinished for request in requests)


def test_tenants_share_a_step_of_prompts(monkeypatch):
    rig = TimedRig(monkeypatch)
    rig.add(prompt(4000), priority=-1, tenant=b"a")
    rig.add(prompt(4000), tenant=b"b")
    rig.core.step()
    assert rig.batches == [[256, 256]]

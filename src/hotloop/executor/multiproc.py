"""A model that runs on ranks, as its engine sees it: one runner, and one KV cache."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from hotloop.abi.batch import Batch, Sampled
from hotloop.config import EngineOptions
from hotloop.core.errors import DeviceError, RankError, reason
from hotloop.core.logging import notice, warn
from hotloop.device.cpu.host import Host
from hotloop.device.device import Device, SharingError
from hotloop.executor import messages
from hotloop.executor.kv_cache import kv_cache_of, layout_for
from hotloop.executor.model_runner import read_samples
from hotloop.executor.worker_group import WorkerGroup, expect
from hotloop.kv.transfers import Load, Owner, Transfer
from hotloop.loader.checkpoint import Checkpoint
from hotloop.loader.memory import MemoryBudget
from hotloop.offload.disk_store import kv_folder
from hotloop.offload.kv_cache import KVCache
from hotloop.offload.sweeper import sweep
from hotloop.tokenizer.tokenizer import Tokenizer

_Reply = TypeVar("_Reply", bound=messages.Reply)


def start_workers(options: EngineOptions) -> WorkerGroup:
    return WorkerGroup(Host().partition_cpus(options.ranks))


def too_few_gpus(options: EngineOptions) -> str:
    """Why the ranks cannot each have one, if they cannot."""
    from hotloop.device.cuda.cards import count_cards
    from hotloop.device.cuda.driver import Driver

    first, count = _first_gpu(options), count_cards(Driver())
    lacking = f"{options.ranks} ranks need GPUs {first} to {first + options.ranks - 1}, and the driver sees {count}"
    return lacking * (first + options.ranks > count)


def _first_gpu(options: EngineOptions) -> int:
    return int(options.device.partition(":")[2] or 0)


class MultiprocExecutor:
    """`device` and `program` are those of a single process, and serve only to estimate costs."""

    def __init__(self, workers: WorkerGroup, checkpoint: Checkpoint, device: Device, tokenizer: Tokenizer) -> None:
        self.workers, self.device, options = workers, device, checkpoint.options
        self._options, self._numbers, on_gpu = options, range(options.ranks), device.properties.target.is_gpu
        if on_gpu and (lacking := too_few_gpus(options)):
            raise DeviceError(f"{lacking}; use fewer ranks, or device cpu")
        cores = Host().default_threads()
        if cores < options.ranks and not on_gpu:
            warn(f"{options.ranks} ranks on {cores} cores will be slower than fewer")
        by_own_cores = options.ranks <= cores == Host().cores() and hasattr(os, "sched_setaffinity")  # with no quota
        own = replace(options, threads=options.threads or (None if by_own_cores else max(1, cores // options.ranks)))
        own = replace(own, target=device.properties.target.name)
        path, starts = os.fsencode(checkpoint.folder.path), dict[int, messages.Command]()
        for number, descriptor in enumerate(workers.descriptors):
            name = f"cuda:{_first_gpu(options) + number}" if on_gpu else "cpu"
            starts[number] = messages.Start(path, replace(own, device=name), number, descriptor)
        needs = [answer.needs for answer in workers.ask(messages.Sized, starts)]

        self.capacity = checkpoint.capacity(needs if on_gpu else [MemoryBudget.pooled(needs)])
        self.program = checkpoint.lower(self.capacity, device.properties)
        checkpoint.announce_choices(self.capacity.context)
        try:
            checkpoint.pack(device, tokenizer, workers.spare)
        except OSError as error:
            raise SharingError(checkpoint.packed_bytes // options.ranks, reason(error)) from error
        prepared = workers.ask(
            messages.Prepared, dict.fromkeys(self._numbers, messages.Prepare(self.capacity, workers.spare.fileno()))
        )
        workers.spare.close()
        if any(answer.layout != prepared[0].layout for answer in prepared):
            raise workers.fail("the ranks disagree on the layout of their windows")

        sweep(kv_folder())  # before the ranks claim their files
        fast_bytes = sum(own.cost(self.capacity.pools) for own in needs)
        connect = messages.Connect([answer.handle for answer in prepared], cores >= options.ranks, fast_bytes)
        connected = workers.ask(messages.Connected, dict.fromkeys(self._numbers, connect))
        self._holders: dict[Owner, list[int]] = {}
        for number, need in enumerate(needs):
            for group in (group for group, size in enumerate(need.pages) if size):
                home = 0 if self.program.groups[group].recurrent else options.rank(number).context_index
                self._holders.setdefault(Owner(group, home), []).append(number)
        self._slots = [
            min(answer.slots[group] for answer, own in zip(connected, needs, strict=True) if own.pages[group])
            for group in range(len(self.program.groups))
        ]
        self._origin = prepared[0].origin
        workers.is_ready = True

    def run(self, batch: Batch) -> list[Sampled]:
        workers = self.workers
        with workers.exchange():
            workers.send(messages.Step.of(batch), self._numbers)
            # Rank 0 ends last, since it samples.
            answers = [workers.receive(number) for number in reversed(self._numbers)]
            if isinstance(wanted := answers[-1], messages.MasksWanted):
                deadline = time.monotonic() + wanted.seconds
                workers.send(messages.Masks([collect(deadline) for collect in batch.masks]), [0])
                answers[-1] = workers.receive(0)
        return read_samples(batch, expect(messages.Drawn, answers)[-1].results)

    def abort(self) -> None:
        self.workers.abort()

    def open_kv_cache(self) -> KVCache:
        options, on_gpu = self._options, self.device.properties.target.is_gpu
        if options.enable_prefix_caching and any(self._slots) and options.kv_swap_gb is None and not on_gpu:
            notice(f"keeping the prefix cache on disk, in {kv_folder()}; kv_swap_gb 0 turns that off")
        connectors = {
            owner: _RankConnectors(self.workers, owner.group, numbers) for owner, numbers in self._holders.items()
        }
        layout = layout_for(self.program, self._slots, options.context_parallel_size)
        return kv_cache_of(layout, connectors, self._origin, options, on_gpu)


class _RankConnectors:
    """Those of the ranks that each hold some heads of the same blocks. A block is there only if all have it.

    Without its ranks it holds nothing, and leaves it to the next step to say why.
    """

    def __init__(self, workers: WorkerGroup, group: int, numbers: list[int]) -> None:
        self._workers, self._group, self._numbers, self.page_seconds = workers, group, numbers, 1e-3

    def _ask(self, kind: type[_Reply], order: messages.Command) -> list[_Reply]:
        with suppress(RankError):
            return self._workers.ask(kind, dict.fromkeys(self._numbers, order))
        return []

    def move(self, transfers: Iterable[Transfer]) -> list[Load]:
        answers = self._ask(messages.Moved, messages.Move.of(self._group, listed := list(transfers)))
        self.page_seconds = max((answer.page_seconds for answer in answers), default=0.0)
        failed = {place for answer in answers for place in answer.failed}
        return [load for place, load in enumerate(listed) if isinstance(load, Load) and place in failed]

    def before_step(self, batch: Batch) -> None:
        """Each rank sees to that as it takes the step."""

    def contents(self) -> tuple[dict[bytes, int], list[bytes]]:
        first, *others = self._ask(messages.Saved, messages.ListSaved(self._group)) or [messages.Saved({}, [])]
        slots = {
            tag: slot for tag, slot in first.slots.items() if all(other.slots.get(tag) == slot for other in others)
        }
        return slots, list(set(first.elsewhere).intersection(*(other.elsewhere for other in others)))

    def lost(self) -> list[bytes]:
        return list({tag for answer in self._ask(messages.Lost, messages.ListLost(self._group)) for tag in answer.tags})

    def erase(self, mark: bytes | None = None) -> None:
        self._ask(messages.Done, messages.Erase(self._group, mark))

    def close(self, tags: Sequence[bytes] | None) -> None:
        self._ask(messages.Done, messages.CloseTier(self._group, None if tags is None else list(tags)))

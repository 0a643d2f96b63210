"""Loads a model: everything that an engine needs before its first step."""

from contextlib import ExitStack, closing, suppress
from functools import cache, partial

from hotloop.abi.batch import Batch, Sampled
from hotloop.chat.generation_config import GenerationDefaults
from hotloop.config import EngineOptions
from hotloop.core.logging import warn
from hotloop.device.device import Device
from hotloop.device.select import open_device
from hotloop.executor.kv_cache import open_kv_cache
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph.cost import even_keys
from hotloop.loader.checkpoint import Checkpoint
from hotloop.spec_decode.opening import open_speculation
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.cache.packed_file import Watch


def _suits(gpu: Device, checkpoint: Checkpoint) -> bool:
    from hotloop.executor.gpu_check import is_trusted

    if checkpoint.options.ranks > 1:
        from hotloop.executor.multiproc import too_few_gpus

        obstacle = too_few_gpus(checkpoint.options)
    else:
        obstacle = checkpoint.obstacle(gpu)
    if obstacle:
        warn(f"using the CPU rather than {gpu.properties.name}, because {obstacle}")
    return not obstacle and is_trusted(gpu)


class LoadedModel:
    """A model on its device, with its tokenizer and an empty KV cache."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        with ExitStack() as resources:
            find = cache(partial(Checkpoint, model, options))  # a wrong device should not wait for a download
            # Ranks have threads of their own, and take the GPUs in order.
            threads, first = (options.threads, None) if options.ranks == 1 else (None, 0)
            device = open_device(options.device, threads, options.target, lambda gpu: _suits(gpu, find()), first)
            self.device = resources.enter_context(device)
            self.checkpoint = checkpoint = find()
            self.workers = None
            if options.ranks > 1:
                from hotloop.executor.multiproc import MultiprocExecutor, start_workers

                self.workers = resources.enter_context(closing(start_workers(options)))
            self.tokenizer = Tokenizer(checkpoint.folder)
            defaults = GenerationDefaults.read(
                checkpoint.folder, self.tokenizer, checkpoint.vocabulary, options.generation_config
            )
            self.runner: ModelRunner | MultiprocExecutor
            if self.workers:
                self.runner = MultiprocExecutor(self.workers, checkpoint, self.device, self.tokenizer)
                open_kv = self.runner.open_kv_cache
            else:
                self.runner, origin = checkpoint.start(self.device, self.tokenizer)
                open_kv = partial(open_kv_cache, self.runner, origin, options)
            self.capacity, self.defaults = self.runner.capacity, defaults
            speculation, kv = open_speculation(checkpoint, self.tokenizer, self.runner.program, self.device), open_kv()
            self._watch = None
            if checkpoint.packed_path and not device.properties.target.is_gpu:  # A GPU has its own copy.
                with suppress(FileNotFoundError):  # The cache was cleared, so nothing can reach the file any more.
                    self._watch = resources.enter_context(closing(Watch(checkpoint.packed_path)))
            self.speculation, self.kv_cache, self.even_keys = speculation, kv, even_keys(self.runner.program)
            self._resources = resources.pop_all()

    @property
    def own_runner(self) -> ModelRunner:
        """For timing its plan, which takes an engine with no ranks."""
        assert isinstance(self.runner, ModelRunner)
        return self.runner

    def execute(self, batch: Batch) -> list[Sampled]:
        """A step's tokens and KV count only if the weights were still whole at its end."""
        samples = self.runner.run(batch)
        if self._watch:
            self._watch.verify()
        return samples

    def abort(self) -> None:
        self.runner.abort()

    def progress(self) -> object:
        """Returns a value that keeps changing while a step is being computed. Any thread may ask."""
        return self.device.progress(), self.workers and self.workers.progress

    def close(self) -> None:
        self._resources.close()

"""Runs the stages of start-up that need no device."""

from hotloop.config import EngineOptions
from hotloop.loader.checkpoint import open_checkpoint
from hotloop.loader.compile import compile_model
from hotloop.loader.memory import CacheSizer, MemoryBudget
from hotloop.loader.resolve import resolve_cache, resolve_config, resolve_scheduler

from support.targets import TARGETS


def resolved(model, **options):
    checkpoint = open_checkpoint(str(model))
    return checkpoint, resolve_config(checkpoint, EngineOptions(**options)).model


def compiled(model, **options):
    return compile_model(*resolved(model, **options), TARGETS[0])


def fingerprint_of(model):
    checkpoint, config = resolved(model)
    return checkpoint.fingerprint(config)


def sampled_fingerprint_of(model):
    checkpoint, config = resolved(model)
    return checkpoint.sampled_fingerprint(config)


def capacity_for(options, groups, context, free, page_bytes):
    sizer = CacheSizer(resolve_scheduler(options, context), groups, 100)
    return sizer.fit(resolve_cache(options), [MemoryBudget(free, 0, page_bytes, free)])

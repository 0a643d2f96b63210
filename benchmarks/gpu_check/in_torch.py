"""The stages that time the same steps and kernels in plain torch, as bfloat16 and replayed from CUDA graphs."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from gpu_check.stage import Record
from gpu_check.workloads import KERNEL_CALLS, SAMPLINGS, WORKLOADS, Workload, median_seconds


def prepare(record: Record, model: str) -> None:
    """Runs two layers and keeps no timing. On a fresh host, reading torch's libraries from disk takes a while."""
    _time(lambda kind, **fields: kind == "skipped" and record(kind, **fields), model, WORKLOADS[model].shortened())


def time_model(record: Record, model: str) -> None:
    _time(record, model, WORKLOADS[model])


def _time(record: Record, model: str, workload: Workload) -> None:
    if not find_spec("torch"):
        record("skipped", reason="torch is not installed")
        return
    import torch

    from gpu_check.torch_llama import Llama

    if torch.cuda.is_available():
        device, free = "cuda", torch.cuda.mem_get_info()[0]
    elif model == "tiny":  # A rehearsal runs torch on the CPU.
        device, free = "cpu", float("inf")
    else:
        record("skipped", reason="torch cannot use the GPU")
        return
    if not (steps := [step for step in workload.steps if workload.memory(step) < free]):
        record("skipped", reason="the GPU has too little free memory")
        return

    def seconds(work: Callable[[], object]) -> float:
        work()  # This loads libraries, which is not allowed during a capture.
        if device == "cpu":
            return median_seconds(work)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return median_seconds(lambda: (graph.replay(), torch.cuda.synchronize()))

    def repeat(kernel: Callable[[int], object]) -> None:
        for call in range(KERNEL_CALLS):
            kernel(call % workload.config["num_hidden_layers"])

    llama = Llama(workload.config, device)
    for step in steps:
        llama.load(step)
        own = partial(record, model=model, engine="torch", step=str(step))
        for sampling in step.samplings:
            taken = seconds(partial(llama.run, **SAMPLINGS[sampling]))
            own("step", sampling=sampling, seconds=taken, tokens_per_second=step.rows / taken)
        if step in workload.kernel_steps:
            for name, kernel in llama.kernels().items():
                own("kernel", name=name, seconds=seconds(partial(repeat, kernel)) / KERNEL_CALLS)

"""A strict stand-in for NVIDIA's driver: cards, contexts and memory. Each method returns what follows the result."""

import ctypes
import hashlib
import os
import sys
import threading
from collections import Counter

from cuda.bindings import driver as api

from support.emulator.driver_state import Context, Handles, Memory, Misuse, Refusal, Stream
from support.emulator.driver_work import Work

_WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuCtxPop", "cuCtxGetCurrent")
_ILLEGAL_IN_CAPTURE = (
    *("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuModuleLoad", "cuModuleUnload"),
    *("cuStreamSynchronize", "cuStreamQuery", "cuEventSynchronize", "cuGraphLaunch"),
)


class StandIn(Work):
    """`calls` counts by function. `launches` lists the latest kernels that ran, and `faults` what went wrong in any."""

    def __init__(self, cards):
        super().__init__()
        self.calls, self.version = Counter(), 12080
        self.contexts = [Context(card) for card in cards]
        self.memory, self.handles = Memory(), Handles()
        self._failures, self._threads, self._lock, self._started = {}, threading.local(), threading.RLock(), False

    def fail(self, function, error, after=0):
        """Makes one call fail, once `after` more have passed. `error` is a name such as OUT_OF_MEMORY, or is called."""
        self._failures[function] = self.calls[function] + after + 1, error

    def answer(self, function, *arguments):
        with self._lock:
            self.calls[function] += 1
            try:
                self._admit(function, arguments)
                values = getattr(self, function)(*arguments)
            except Refusal as refusal:
                return (getattr(api.CUresult, f"CUDA_ERROR_{refusal}"),)
            values = () if values is None else values if isinstance(values, tuple) else (values,)
            return api.CUresult.CUDA_SUCCESS, *values

    def _admit(self, function, arguments):
        turn, error = self._failures.get(function, (0, None))
        if turn == self.calls[function]:
            if callable(error):
                error()
            else:
                if function == "cuStreamEndCapture":  # which ends it even in failing
                    self.cuGraphDestroy(self.cuStreamEndCapture(*arguments))
                raise Refusal(error)
        if not self._started and function not in ("cuInit", "cuDriverGetVersion"):
            raise Misuse(f"{function} came before cuInit")
        if not function.startswith(_WITHOUT_CONTEXT):
            self.raise_fault()
        if function.startswith(_ILLEGAL_IN_CAPTURE) and self.is_capturing():
            raise Misuse(f"{function} is illegal during a capture")

    def is_capturing(self):
        return any(stream.capturer == threading.get_ident() for stream in self.streams())

    @property
    def stack(self):
        """This thread's contexts."""
        return vars(self._threads).setdefault("stack", [])

    @property
    def context(self):
        if not self.stack or not self.stack[-1].retained:
            raise Misuse("this thread has no current context")
        return self.stack[-1]

    def streams(self):
        return [thing for thing in self.handles.live.values() if isinstance(thing, Stream)]

    def record_fault(self, context, message):
        context.fault = message
        self.faults.append(message)
        print(f"the stand-in GPU faulted: {message}", file=sys.stderr)

    def raise_fault(self):
        if self.context.fault:
            raise Refusal("ILLEGAL_ADDRESS")

    def leaks(self):
        things = [type(thing).__name__.lower() for thing in self.handles.live.values()]
        things += [f"{block.size} {'pinned' if block.pinned else 'device'} bytes" for block in self.memory.blocks]
        things += ["a retained context" for context in self.contexts if context.retained]
        return things + ["a current context"] * len(self.stack)

    def forget_leaks(self):
        """After a test has kept something from being given back."""
        self.contexts = [Context(context.card) for context in self.contexts]
        self.memory, self.handles, self._threads = Memory(), Handles(), threading.local()

    def cuInit(self, flags):
        if not self.contexts:
            raise Refusal("NO_DEVICE")
        self._started = True

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return len(self.contexts)

    def cuDeviceGet(self, ordinal):
        if not 0 <= ordinal < len(self.contexts):
            raise Refusal("INVALID_DEVICE")
        return api.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return (self.contexts[int(device)].card.name.encode()[: length - 1] + b"\0").ljust(length)

    def cuDeviceGetUuid(self, device):
        uuid, described = api.CUuuid(), f"{int(device)} {self.contexts[int(device)].card.name}"
        ctypes.memmove(uuid.getPtr(), hashlib.sha256(described.encode()).digest(), 16)
        return uuid

    def cuDeviceTotalMem(self, device):
        return self.contexts[int(device)].card.memory

    def cuDeviceGetAttribute(self, attribute, device):
        card = self.contexts[int(device)].card
        return {
            "COMPUTE_CAPABILITY_MAJOR": card.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": card.capability % 10,
            "MULTIPROCESSOR_COUNT": card.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card.shared_bytes,
            "MAX_THREADS_PER_MULTIPROCESSOR": self.RESIDENT_THREADS,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": self.RESIDENT_BLOCKS,
            "MAX_GRID_DIM_X": 2**31 - 1,
            "TEXTURE_ALIGNMENT": 512,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        self.contexts[int(device)].retained += 1
        return api.CUcontext(int(device) + 1)

    def cuDevicePrimaryCtxRelease(self, device):
        context = self.contexts[int(device)]
        if not context.retained:
            raise Misuse("a context was released more often than it was retained")
        context.retained -= 1
        if context.fault and not context.retained:  # nothing could be given back, so none of it is a leak
            context.fault = None
            self.memory.blocks = [block for block in self.memory.blocks if block.context is not context]
            self.handles.live = {n: thing for n, thing in self.handles.live.items() if thing.context is not context}

    def cuCtxPushCurrent(self, handle):
        if not (context := self.contexts[int(handle) - 1]).retained:
            raise Misuse("this context was released")
        self.stack.append(context)

    def cuCtxPopCurrent(self):
        if not self.stack:
            raise Misuse("this thread has no current context")
        return api.CUcontext(self.contexts.index(self.stack.pop()) + 1)

    def cuCtxGetCurrent(self):
        return api.CUcontext(self.contexts.index(self.stack[-1]) + 1 if self.stack else 0)

    def cuCtxSynchronize(self):
        """Other libraries call it, and it spoils any thread's capture."""
        streams = [stream for stream in self.streams() if stream.context is self.context]
        for stream in streams:
            stream.spoilt = stream.captured is not None
            stream.run()
        if any(stream.spoilt for stream in streams):
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        self.raise_fault()

    def cuMemGetInfo(self):
        card = self.context.card
        return card.memory - card.taken - self.memory.used(self.context), card.memory

    def cuMemAlloc(self, size):
        if not 0 < size <= self.cuMemGetInfo()[0]:
            raise Refusal("OUT_OF_MEMORY" if size else "INVALID_VALUE")
        return api.CUdeviceptr(self.memory.add(self.context, size).address)

    def cuMemFree(self, address):
        """It is not promised to wait for the GPU, so here it does not."""
        self.memory.remove(self.context, int(address), pinned=False)

    def cuIpcGetMemHandle(self, address):
        block, _ = self.memory.on_device(self.context, int(address), 1)
        if block.address != int(address) or block.theirs or any(stream.queue for stream in self.streams()):
            raise Misuse("only a whole allocation of its own can be shared, and only once its work is done")
        handle, described = api.CUipcMemHandle(), f"{block.export()} {block.size}".encode()
        ctypes.memmove(handle.getPtr(), described, len(described))
        return handle

    def cuIpcOpenMemHandle(self, handle, flags):
        path, size = ctypes.string_at(handle.getPtr()).decode().split()
        if path.startswith(f"/proc/{os.getpid()}/"):
            raise Refusal("INVALID_CONTEXT")
        if not (self.context.card.has_peers and flags == api.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS):
            raise Refusal("PEER_ACCESS_UNSUPPORTED")
        return api.CUdeviceptr(self.memory.add(self.context, int(size), theirs=path).address)

    def cuIpcCloseMemHandle(self, address):
        self.memory.remove(self.context, int(address), pinned=False, theirs=True)

    def cuMemHostAlloc(self, size, flags):
        if not size:
            raise Refusal("INVALID_VALUE")
        return self.memory.add(self.context, size, True, bool(flags & api.CU_MEMHOSTALLOC_DEVICEMAP)).host

    def cuMemHostGetDevicePointer(self, address, flags):
        block, _ = self.memory.on_host(self.context, address, 1)
        if block.address is None or flags:
            raise Refusal("INVALID_VALUE")
        return api.CUdeviceptr(block.address + address - block.host)

    def cuMemFreeHost(self, address):
        self.memory.remove(self.context, address, pinned=True)

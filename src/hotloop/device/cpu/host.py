"""Asks the operating system about processors and memory. All that is particular to one system is here."""

import ctypes
import mmap
import os
import platform
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

from hotloop.abi.parallel import partition
from hotloop.core.sizes import ceil_div
from hotloop.lang.llvm import host_features
from hotloop.lang.target import HOST_ARCH, TARGETS, Target

HUGE_PAGE = 2 << 20
_MIN_PINNED = 4  # Fewer threads do better if they can step aside for a server's other work.
# Each Arm feature's entry and bit in Linux's auxiliary vector, and its name on macOS.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "i8mm": (26, 13, "FEAT_I8MM")}
_REQUEST_AMX = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_MBIND, _MPOL_INTERLEAVE = {"x86_64": 237, "aarch64": 235}, 3  # the C library has no wrapper


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(text: str) -> int | None:
    return int(text) if text.isdigit() else None


def _field(text: str, name: str) -> int | None:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _sysctl(name: str) -> str:
    if sys.platform == "darwin":
        return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
    return ""


@cache
def _features() -> frozenset[str]:
    """Returns the features that this process may use. LLVM does not report Arm's on every system."""
    libc, is_linux = ctypes.CDLL(None), sys.platform == "linux"
    if HOST_ARCH != "aarch64":
        # Linux ends a process that uses AMX without asking first, and a sandbox may say no.
        may_use_amx = "amx-tile" in host_features() and is_linux and not libc.syscall(*map(ctypes.c_long, _REQUEST_AMX))
        return host_features() if may_use_amx else host_features() - {"amx-tile"}

    def has(entry: int, bit: int, name: str) -> bool:
        if is_linux:
            return bool(libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1)
        return _sysctl(f"hw.optional.arm.{name}") == "1"

    return frozenset(feature for feature, place in _ARM_FEATURES.items() if has(*place))


def runs_here(target: Target) -> bool:
    return target.arch == HOST_ARCH and _features().issuperset(target.features)


def host_targets() -> list[Target]:
    """Lists the targets that this processor can execute, fastest first."""
    return [target for target in TARGETS.values() if runs_here(target)]


def parent_holds(file: os.stat_result) -> bool:
    """Tells whether the parent process is seen to have that file open."""
    for descriptor in Path(f"/proc/{os.getppid()}/fd").glob("*"):
        with suppress(OSError):
            if os.path.samestat(descriptor.stat(), file):
                return True
    return False


class Host:
    """Reads /proc and /sys under `root`, and asks POSIX or sysctl where they do not exist."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpus = root / "sys/devices/system/cpu"

    def processor_name(self) -> str:
        info = _text(self._root / "proc/cpuinfo")
        name = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
        if not name:  # Arm's Linux gives only numbers
            pattern = r"^CPU implementer\s*: (\w+).*?^CPU part\s*: (\w+)"
            parts = dict.fromkeys(re.findall(pattern, info, re.MULTILINE | re.DOTALL))
            if parts:
                return f"Arm ({'; '.join(f'implementer {maker}, part {part}' for maker, part in parts)})"
            return _sysctl("machdep.cpu.brand_string") or platform.machine()
        # Hypervisors often blur the name, and then only these numbers tell the generation.
        family, model = _field(info, r"cpu family\s*"), _field(info, r"model\s*")
        return name[1].strip() + (f" (family {family}, model {model})" if family else "")

    def allowed_cpus(self) -> set[int]:
        if hasattr(os, "sched_getaffinity"):
            return os.sched_getaffinity(0)
        return set(range(os.cpu_count() or 1))

    def cores(self) -> int:
        """Counts the physical cores that this process may run on, and that are quick enough to help."""
        return _number(_sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")) or len(self._useful_cores())

    def _useful_cores(self) -> list[list[int]]:
        """Lists each core's allowed CPUs, node by node.

        Efficiency cores help, as quicker threads steal their tasks. But every call would wait for a task on a core with
        under 40% of the best one's capacity, or on one that lacks the others' third-level cache.
        """
        cpus = sorted(self.allowed_cpus())
        capacities = {n: _number(_text(self._cpus / f"cpu{n}/cpu_capacity")) or 1024 for n in cpus}
        least = 0.4 * max(capacities.values())
        cpus = [n for n in cpus if capacities[n] >= least]
        cores: dict[str | int, list[int]] = {}
        for n in [n for n in cpus if (self._cpus / f"cpu{n}/cache/index3").exists()] or cpus:
            cores.setdefault(self._core_of(n), []).append(n)
        return sorted(cores.values(), key=lambda core: self._nodes_of(core[0]))

    def cores_to_pin(self, threads: int) -> list[list[int]]:
        """Returns a core for each thread if they fill all the cores, so that no two can come to share one.

        Otherwise it returns none. The spare cores may be meant for other processes, which would pick the same ones.
        """
        cores = self._useful_cores() if threads >= _MIN_PINNED and hasattr(os, "sched_setaffinity") else []
        return cores if len(cores) == threads else []

    def memory_nodes(self) -> list[int]:
        """Lists the NUMA nodes of the CPUs that this process may run on."""
        return sorted({node for n in self.allowed_cpus() for node in self._nodes_of(n)})

    def _core_of(self, cpu: int) -> str | int:
        return _text(self._cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu

    def _nodes_of(self, cpu: int) -> list[int]:
        return [int(link.name.removeprefix("node")) for link in self._cpus.glob(f"cpu{cpu}/node[0-9]*")]

    def partition_cpus(self, ranks: int) -> list[list[int]]:
        """Gives each rank whole cores, on one NUMA node unless it has several to itself.

        If there are too few cores, every list is empty.
        """
        nodes: dict[int, list[list[int]]] = {}
        for core in self._useful_cores():
            nodes.setdefault(min(self._nodes_of(core[0]), default=0), []).append(core)
        groups = list(nodes.values())
        counts = [len(partition(ranks, n, len(groups))) for n in range(len(groups))]
        if not all(0 < count <= len(cores) for count, cores in zip(counts, groups, strict=True)):
            groups, counts = [list(chain(*groups))], [ranks]
        cpus = [
            sorted(cpu for core in partition(len(cores), n, count) for cpu in cores[core])
            for cores, count in zip(groups, counts, strict=True)
            for n in range(count)
        ]
        return cpus if all(cpus) else [[] for _ in cpus]

    def default_threads(self) -> int:
        """Returns one thread per core, within the CPU quota.

        A fraction is dropped, as a throttled thread stalls all.
        """
        limits = [self.cores()]
        for folder in self._cgroups("cpu"):
            version_1 = [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
            quota, period = map(_number, _text(folder / "cpu.max").split() or version_1)
            if quota and period:
                limits.append(max(1, quota // period))
        return min(limits)

    def first_level_cache(self) -> tuple[int, int]:
        """Returns the data cache's size and line length, or the smallest in common use if the system does not tell."""
        for folder in sorted(self._cpus.glob(f"cpu{min(self.allowed_cpus())}/cache/index*")):
            size = _number(_text(folder / "size").removesuffix("K"))
            if size and _text(folder / "level") == "1" and _text(folder / "type") != "Instruction":
                return size * 1024, _number(_text(folder / "coherency_line_size")) or 64
        size = _number(_sysctl("hw.perflevel0.l1dcachesize") or _sysctl("hw.l1dcachesize"))
        return size or 32768, _number(_sysctl("hw.cachelinesize")) or 64

    def memory(self) -> tuple[int, int]:
        """Returns total and available bytes, within the cgroup's limit.

        File pages can be dropped, so they are available.
        """
        info = _text(self._root / "proc/meminfo")
        total = 1024 * (_field(info, "MemTotal") or ceil_div(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, 1024))
        available = _field(info, "MemAvailable")
        free = total if available is None else 1024 * available
        for folder in self._cgroups("memory"):
            limit = _number(_text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes"))
            if limit is not None and limit < total + free:
                used = _number(_text(folder / "memory.current") or _text(folder / "memory.usage_in_bytes")) or 0
                stat = _text(folder / "memory.stat")
                kinds = "active_file", "inactive_file"
                files = sum(_field(stat, f"total_{kind}") or _field(stat, kind) or 0 for kind in kinds)
                total, free = min(total, limit), min(free, max(0, limit - used + files))
        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:  # `ulimit -v` counts pages that are never touched, too
            mapped = 1024 * (_field(_text(self._root / "proc/self/status"), "VmSize") or 0)
            free = min(free, max(0, address_space - mapped))
        return total, min(free, total)

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Yields this process's cgroup and its ancestors, in version 1 and 2. A container sees only the topmost."""
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                mount = self._root / "sys/fs/cgroup" / (controller if controllers else "")
                yield from (mount / folder for folder in (group, *group.parents))


def c_function(name: str) -> int:
    """Returns the address of a function of the C library."""
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value or 0


def nameless_file() -> int:
    """Opens a file for memory that processes share. It ends with the last of them, and /dev/shm's size is no limit."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("hotloop-symmetric")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def reserve(descriptor: int, size: int) -> None:
    """Allocates the file's pages now, on this thread's NUMA node.

    A page that could not be had later would be a crash.
    """
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def map_shared(descriptor: int, size: int) -> mmap.mmap:
    return _with_huge_pages(mmap.mmap(descriptor, size))


def map_zeros(size: int) -> mmap.mmap:
    """Maps memory that takes room only once it is touched."""
    return _with_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def map_read_only(descriptor: int, huge: bool = True) -> mmap.mmap:
    """Maps a file. With `huge` pages, a fault reads megabytes around the byte that was wanted."""
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    return _with_huge_pages(memory) if huge else memory


def longest_read_ahead(folder: Path) -> int:
    """Returns how many bytes of a file in that folder the system will read ahead for one request."""
    sizes = [128]  # in KiB, and Linux's default
    with suppress(OSError):
        number = folder.stat().st_dev
        disk = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")
        queues = disk / "queue", disk / "../queue"  # A partition has no queue of its own.
        sizes += [_number(_text(queue / name)) or 0 for queue in queues for name in ("read_ahead_kb", "max_sectors_kb")]
    return 1024 * max(sizes) // mmap.PAGESIZE * mmap.PAGESIZE


def interleave(memory: mmap.mmap, nodes: Sequence[int]) -> bool:
    """Has untouched pages placed on those NUMA nodes in turn.

    Returns False if that is forbidden, as in many containers.
    """
    if sys.platform != "linux" or HOST_ARCH not in _MBIND:
        return False
    words = max(nodes) // 64 + 2
    mask = (ctypes.c_uint64 * words)()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    arguments = _MBIND[HOST_ARCH], start, len(memory), _MPOL_INTERLEAVE, ctypes.addressof(mask), 64 * words, 0
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0)


def _with_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    if len(memory) >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # only advice, which a kernel may be built without
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory

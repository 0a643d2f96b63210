import pytest

from hotloop.device.cpu.host import Host

GB = 1 << 30


def host(root, monkeypatch, files):
    """32 cores of two threads each, and 64 GiB."""
    files = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB\n"} | files
    files |= {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    monkeypatch.setattr(Host, "allowed_cpus", lambda self: set(range(64)))
    return Host(root)


V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc"}
V2 = {"proc/self/cgroup": "0::/pod/app"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 32),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 32),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "250000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "400000 100000"}, 4),
        (V2 | {"sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_threads_follow_cores_and_the_quota(tmp_path, monkeypatch, files, threads):
    assert host(tmp_path, monkeypatch, files).default_threads() == threads


def test_only_the_nodes_of_allowed_cpus_count(tmp_path, monkeypatch):
    found = host(tmp_path, monkeypatch, {f"sys/devices/system/cpu/cpu{n}/node{n // 16}": "" for n in range(64)})
    assert found.memory_nodes() == [0, 1, 2, 3]
    monkeypatch.setattr(Host, "allowed_cpus", lambda self: {17, 20})
    assert found.memory_nodes() == [1]


@pytest.mark.parametrize(
    ("name", "text", "threads"),
    [
        ("cpu_capacity", lambda core: 1024 if core < 8 else 600, 32),
        ("cpu_capacity", lambda core: 1024 if core < 8 else 280, 8),
        ("cache/index3/size", lambda core: "24M" if core < 30 else None, 30),
    ],
)
def test_efficiency_cores_count_unless_they_are_far_slower(tmp_path, monkeypatch, name, text, threads):
    files = {f"sys/devices/system/cpu/cpu{n}/{name}": str(text(n % 32)) for n in range(64) if text(n % 32)}
    assert host(tmp_path, monkeypatch, files).default_threads() == threads


def test_threads_are_pinned_node_by_node_but_only_if_they_fill_the_allowed_cores(tmp_path, monkeypatch):
    found = host(tmp_path, monkeypatch, {f"sys/devices/system/cpu/cpu{n}/node{n % 2}": "" for n in range(64)})
    assert found.cores_to_pin(16) == found.cores_to_pin(64) == [] and len(found.cores_to_pin(32)) == 32
    monkeypatch.setattr(Host, "allowed_cpus", lambda self: {4, 5, 6, 7, 36})
    assert found.cores_to_pin(4) == [[4, 36], [6], [5], [7]]


def test_threads_follow_affinity(tmp_path, monkeypatch):
    found = host(tmp_path, monkeypatch, {})
    monkeypatch.setattr(Host, "allowed_cpus", lambda self: {0, 32, 1, 2})
    assert found.default_threads() == 3


@pytest.mark.parametrize(
    ("files", "memory"),
    [
        (V2 | {"sys/fs/cgroup/pod/app/memory.max": "max"}, (64 * GB, 60 * GB)),
        (
            V2
            | {"sys/fs/cgroup/pod/memory.max": str(4 * GB), "sys/fs/cgroup/pod/memory.current": str(3 * GB)}
            | {"sys/fs/cgroup/pod/memory.stat": f"inactive_file {GB}\nactive_file 0"},
            (4 * GB, 2 * GB),
        ),
        (V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": str(2 * GB)}, (2 * GB, 2 * GB)),
        (V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712"}, (64 * GB, 60 * GB)),
    ],
)
def test_memory_follows_the_limit(tmp_path, monkeypatch, files, memory):
    assert host(tmp_path, monkeypatch, files).memory() == memory


def test_arm_processors_are_told_apart(tmp_path, monkeypatch):
    cores = [
        f"processor\t: 0\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: {n}\n"
        for n in ("0xd05", "0xd05", "0xd0b")
    ]
    name = host(tmp_path, monkeypatch, {"proc/cpuinfo": "\n".join(cores)}).processor_name()
    assert name == "Arm (implementer 0x41, part 0xd05; implementer 0x41, part 0xd0b)"

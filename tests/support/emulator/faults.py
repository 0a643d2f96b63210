"""Says what went wrong, from the state that an abandoned launch left."""

from support.emulator.state import ATOMIC, EPOCH, EXIT, IN_FLIGHT, MAX_COPIES, SEVERAL, WHOLE_WARP, Trap, state


class Fault(Exception):
    """A kernel did what would fault, hang or be undefined on a GPU."""


_PLAIN = {
    Trap.MISALIGNED_GLOBAL: "misaligned access: global address {address:#x} is no multiple of {size}",
    Trap.MISALIGNED_SHARED: "misaligned access: shared address {address:#x} is no multiple of {size}",
    Trap.OUTSIDE_SHARED: "out-of-bounds access of {size} bytes at shared address {address:#x}, of {shared_bytes:#x}",
    Trap.ENDLESS: "endless loop, or too long a one",
    Trap.DIVISION: "division by zero",
    Trap.UNREACHABLE: "undefined behaviour: the compiler took this code to be unreachable",
    Trap.PARTIAL_SHUFFLE: "shuffle of less than a whole warp, which the emulator lacks",
    Trap.COPY_SIZE: "cp.async of {size} bytes at global address {address:#x}: the emulator has only 0 and 16",
    Trap.TOO_MANY_COPIES: f"more than {MAX_COPIES} copies in flight",
    Trap.STACK: "the kernel's variables overflow the emulator's stack",
}
_VERBS = {Trap.SHARED_READ: "read", Trap.SHARED_WRITE: "write", Trap.SHARED_ATOMIC: "atomic update"}


def _global(trap, address, size, memory):
    place = f"of {size} bytes at global address {address:#x}"
    if any(start <= address and address + size <= start + length for start, length, *_ in memory):
        return f"write to read-only memory, {place}"
    problem = f"out-of-bounds {'write' if trap is Trap.GLOBAL_WRITE else 'read'} {place}"
    if not memory:
        return problem
    start, length, *_ = min(memory, key=lambda span: max(span[0] - address, address - span[0] - span[1] + 1))
    return f"{problem}, which is byte {address - start} of the nearest span, of {length} bytes at {start:#x}"


def _who(stamp):
    who = stamp % EPOCH & ~ATOMIC
    return {SEVERAL: "several threads", WHOLE_WARP: "ldmatrix"}.get(who, f"thread {who}")


def _conflict(trap, address, own):
    """What forbids the access to this byte, if anything does."""
    now, written, read = int(state().now[0]), int(state().written[address]), int(state().read[address])
    access = f"{_VERBS[trap]} of shared address {address:#x}"
    if written >= IN_FLIGHT:
        return f"unawaited copy: {access}, which a cp.async of {_who(written)} is still filling"
    if written < state().block_began[0] and trap is not Trap.SHARED_WRITE:
        return f"unwritten memory: {access}, which nothing in this block has written"
    if written >= now and written & ~ATOMIC != now + own and not (written & ATOMIC and trap is Trap.SHARED_ATOMIC):
        return f"race: {access} after a write by {_who(written)}, with no barrier between"
    if read >= now and read != now + own and trap is not Trap.SHARED_READ:
        return f"race: {access} after a read by {_who(read)}, with no barrier between"
    return None


def _divergence(lines, site, other):
    is_warp_wide = any(line != EXIT and "barrier" not in lines[line] for line in (site, other))
    this, that = ("has exited" if line == EXIT else f"is at line {line + 1}" for line in (site, other))
    problem = (
        f"divergent {'warp-wide operation' if is_warp_wide else 'barrier'}: this thread {this}, and another {that}"
    )
    return problem + _quote(lines, other)


def _quote(lines, site):
    return "" if site == EXIT else f"\n  line {site + 1}: {lines[site].strip()}"


def diagnose(entry, lines, memory):
    gpu = state()
    trap, fields = Trap(gpu.trap[0]), (gpu.site, gpu.address, gpu.size, gpu.block, gpu.thread)
    site, address, size, block, thread = (int(field[0]) for field in fields)
    if trap in _PLAIN:
        problem = _PLAIN[trap].format(address=address, size=size, shared_bytes=gpu.shared_bytes[0])
    elif trap in _VERBS:
        own = WHOLE_WARP if "ldmatrix" in lines[site] else thread
        problem = next(filter(None, (_conflict(trap, byte, own) for byte in range(address, address + size))))
    elif trap is Trap.DIVERGED:
        problem = _divergence(lines, site, address)
    else:
        problem = _global(trap, address % 2**64, size, memory)
    return Fault(f"kernel {entry}, block {block}, thread {thread}: {problem}{_quote(lines, site)}")

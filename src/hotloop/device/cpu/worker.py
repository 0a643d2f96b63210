"""Defines the native loop that every thread of the pool runs. It is written in the kernel language.

A call's tasks are divided into one contiguous share per thread. A thread empties its own share, then steals from the
others. Whoever finishes the last task opens the next call. So a barrier waits for tasks, never for threads: one that is
asleep or descheduled holds nobody up. A thread touches a plan only while it holds one of its tasks.

The work that opens and closes a call does not grow with the threads. One word opens a call, and each thread works out
the shares from it. Finished tasks are counted in a tree. A thread looks at its nearest neighbours' shares at once, and
at the others only while it would otherwise be spinning.
"""

from dataclasses import dataclass
from typing import NamedTuple

from hotloop.lang.primitives import monotonic, pause
from hotloop.lang.tracer import ABORTED, TOO_MANY_ROWS, Tracer
from hotloop.lang.values import Value, boolean, i32, i64
from hotloop.lang.vectors import minimum, where

LINE = 16  # words that keep apart what different threads write: caches fetch 64-byte lines in pairs

# The pool's words.
# TICKET rises when a call opens or the plan stops. OPEN has the latest call's epoch, and below that its tasks.
TICKET, OPEN, SLEEPERS, STATE, CLOSING, CURRENT, ROWS = range(7)
NEXT, STARTING, STATUS, ABORT, STAMP, TURNS = range(LINE, LINE + 6)
THREADS, SPIN_NANOSECONDS, CLOCK, LOCK, UNLOCK, WAIT, BROADCAST, PROFILING = range(2 * LINE, 2 * LINE + 8)
MUTEX, CONDITION, SHARES = 3 * LINE, 4 * LINE, 5 * LINE
# Each thread has two lines from SHARES on. The first has its share's latest epoch, and below that the tasks taken in
# it. The second may hold a node of the tree: the count of finished tasks in a run of shares.
THREAD_WORDS, EPOCH = 2 * LINE, 1 << 28
FAN_IN, NEIGHBOURS = 8, 3

# A call's words. A plan ends with a call whose function is null.
CALL_WORDS = 15
FUNCTION, ARGUMENTS, TASKS, COUNT, CAPACITY, BLOCK, MIN_ROWS, MAX_ROWS, FLAG, WORKSPACE, STRIDE = range(CALL_WORDS - 4)
TIMES, LOOP = range(CALL_WORDS - 4, CALL_WORDS - 2)  # if it closes a loop: the count's address, and the first call's
SPENT, BUSY = range(CALL_WORDS - 2, CALL_WORDS)  # nanoseconds, when profiling: from barrier to barrier, and in tasks

STOPPED, RUNNING, AT_FLAG = range(3)

_PAUSES = 32  # between two looks at the clock, or at a distant share
SLICE_NANOSECONDS = 100_000_000  # The caller returns to Python this often, so that Ctrl-C is seen.


@dataclass(frozen=True)
class Worker:
    """The loop of one thread.

    Task 0 is the thread that runs the plan, and the others return only when the pool closes.
    """

    def trace(self, k: Tracer) -> None:
        thread = _Thread(k)
        pool, is_caller = thread.pool, k.program_id == 0
        deadline = thread.now() + SLICE_NANOSECONDS
        leads = k.variable(boolean, False)
        with k.when(is_caller):
            with k.when(pool[STARTING] != 0):
                pool[STARTING] = 0
                pool[STATE] = RUNNING
                leads.set(True)
        with k.forever():
            with k.when(leads):
                thread.open_next_call()
                thread.announce()
            ticket = (pool + TICKET).atomic_load()
            k.exit_if((pool + CLOSING).atomic_load() != 0)
            with k.when(is_caller):
                k.exit_if((pool + STATE).atomic_load() != RUNNING)
            leads.set(thread.run_tasks())
            with k.when(is_caller):
                with k.when(thread.now() > deadline):
                    pool[STARTING] = leads.to(i64)  # the next entry takes up the lead
                    k.exit_if(is_caller)
            with k.when(~leads):
                thread.wait_for_ticket(ticket)


class _Shares(NamedTuple):
    """How a call's tasks are divided."""

    tasks: Value
    shares: Value

    def first_task(self, share: Value) -> Value:
        return self.tasks * share // self.shares


class _Thread:
    def __init__(self, k: Tracer) -> None:
        self.k = k
        self.pool = k.output("pool", i64)
        self.threads = self.pool[THREADS]

    def now(self) -> Value:
        return monotonic(self.k, self.pool[CLOCK])

    def open_next_call(self) -> None:
        """Moves on through the plan while no task runs, until there are tasks to share or the plan stops."""
        k, pool = self.k, self.pool
        with k.forever() as leave_if:
            with k.when(pool[PROFILING] != 0):
                self._charge_time()
            with k.when((pool + ABORT).atomic_load() != 0):
                pool[STATUS] = ABORTED
            call = k.pointer(pool[NEXT], i64)
            ended = (pool[STATUS] != 0) | (call[FUNCTION] == 0)
            stops = ended | (k.pointer(call[FLAG], i64).atomic_load() == 0)
            with k.when(stops):
                (pool + STATE).atomic_swap(where(ended, k.constant(i64, STOPPED), AT_FLAG))
            leave_if(stops)

            rows = k.pointer(call[COUNT], i32)[0].to(i64)
            pool[CURRENT], pool[ROWS], pool[NEXT] = call.address, rows, (call + CALL_WORDS).address
            with k.when(call[LOOP] != 0):
                again = pool[TURNS] + 1 < k.pointer(call[TIMES], i32)[0]
                pool[NEXT], pool[TURNS] = where(again, call[LOOP], pool[NEXT]), where(again, pool[TURNS] + 1, 0)
            with k.when(rows > call[CAPACITY]):
                pool[STATUS] = TOO_MANY_ROWS
            wanted = (rows >= call[MIN_ROWS]) & (rows <= minimum(call[MAX_ROWS], call[CAPACITY]))
            tasks = where(wanted, (rows + call[BLOCK] - 1) // call[BLOCK] * call[TASKS], 0)
            with k.when(tasks >= EPOCH):
                pool[STATUS] = TOO_MANY_ROWS
            with k.when(tasks == 1):  # not worth a barrier
                self._run_task(k.constant(i64, 0))
            with k.when(opens := (tasks > 1) & (tasks < EPOCH)):
                (pool + OPEN).release_store((pool[OPEN] & -EPOCH) + EPOCH + tasks)
            leave_if(opens)

    def _charge_time(self) -> None:
        k, pool, now = self.k, self.pool, self.now()
        with k.when(pool[STAMP] != 0):
            call = k.pointer(pool[CURRENT], i64)
            call[SPENT] = call[SPENT] + now - pool[STAMP]
        pool[STAMP] = now

    def run_tasks(self) -> Value:
        """Works on the open call while it has tasks left. Returns whether this thread finished the last of them."""
        k, pool, leads = self.k, self.pool, self.k.variable(boolean, False)
        opened = (pool + OPEN).atomic_load()
        call = _Shares(opened & EPOCH - 1, minimum(opened & EPOCH - 1, self.threads))
        # A thread with no share of its own leaves the owners a head start.
        misses = k.variable(i64, (k.program_id >= call.shares).to(i64) * (NEIGHBOURS + 1))
        turn = k.variable(i64, k.program_id)
        with k.forever() as leave_if:
            leave_if(turn == k.program_id + call.shares)
            with k.when((misses > NEIGHBOURS) & (pool[SPIN_NANOSECONDS] > 0)), k.range(_PAUSES):
                with k.when((pool + OPEN).atomic_load() == opened):
                    pause(k)
            leave_if((pool + OPEN).atomic_load() != opened)
            share = turn % call.shares
            finished = self._empty(share, call, opened)
            misses.set(where(finished > 0, 0, misses + 1))
            with k.when(finished > 0):
                leads.set(self._report(share, call, finished))
            leave_if(leads)
            turn.set(turn + 1)
        return leads.get()

    def _empty(self, share: Value, call: _Shares, opened: Value) -> Value:
        """Runs the tasks that it can claim of one share, and returns their number."""
        k, word = self.k, self.pool + SHARES + share * THREAD_WORDS
        first, epoch, finished = call.first_task(share), opened & -EPOCH, k.variable(i64, 0)
        size = call.first_task(share + 1) - first
        with k.forever() as leave_if:
            seen = word.atomic_load()
            # While this call is still open, another epoch can only be an earlier one.
            leave_if((self.pool + OPEN).atomic_load() != opened)
            taken = where(seen & -EPOCH == epoch, seen - epoch, 0)
            leave_if(taken == size)
            with k.when(word.compare_and_swap(seen, epoch + taken + 1)):
                self._run_task(first + taken)
                finished.set(finished + 1)
        return finished.get()

    def _report(self, share: Value, call: _Shares, finished: Value) -> Value:
        """Counts finished tasks up the tree, as far as they complete its nodes. Returns whether they complete all."""
        k, done, is_last = self.k, self.k.variable(i64, finished), self.k.variable(boolean, False)
        width, level = k.variable(i64, FAN_IN), k.variable(i64, 0)
        with k.forever() as leave_if:
            first = share & -width
            node = self.pool + SHARES + (first + level) * THREAD_WORDS + LINE
            total = call.first_task(minimum(first + width, call.shares)) - call.first_task(first)
            with k.when(done < total):
                leave_if(node.atomic_add(done) + done < total)
                node[0] = 0
            is_last.set(width >= call.shares)
            leave_if(is_last)
            done.set(total)
            width.set(width * FAN_IN)
            level.set(level + 1)
        return is_last.get()

    def _run_task(self, task: Value) -> None:
        k, pool = self.k, self.pool
        call = k.pointer(pool[CURRENT], i64)
        start = k.variable(i64, 0)
        with k.when(pool[PROFILING] != 0):
            start.set(self.now())
        status = k.call(
            call[FUNCTION], call[ARGUMENTS], task, pool[ROWS], call[WORKSPACE] + k.program_id * call[STRIDE]
        )
        with k.when(start != 0):
            (call + BUSY).atomic_add(self.now() - start)
        with k.when(status != 0):
            (pool + STATUS).atomic_swap(status)

    def announce(self) -> None:
        k, pool = self.k, self.pool
        (pool + TICKET).atomic_add(1)
        with k.when((pool + SLEEPERS).atomic_load() > 0):
            # Passing through the mutex ensures that a thread on its way to sleep has got there.
            k.call(pool[LOCK], pool + MUTEX)
            k.call(pool[UNLOCK], pool + MUTEX)
            k.call(pool[BROADCAST], pool + CONDITION)

    def wait_for_ticket(self, seen: Value) -> None:
        k, pool = self.k, self.pool
        ticket = pool + TICKET
        patience = self.now() + pool[SPIN_NANOSECONDS]
        with k.forever() as stop_spinning_if:
            with k.range(_PAUSES):
                stop_spinning_if(ticket.atomic_load() != seen)
                pause(k)
            stop_spinning_if(self.now() > patience)
        with k.when(ticket.atomic_load() == seen):
            k.call(pool[LOCK], pool + MUTEX)
            (pool + SLEEPERS).atomic_add(1)
            with k.forever() as wake_if:
                wake_if(ticket.atomic_load() != seen)
                k.call(pool[WAIT], pool + CONDITION, pool + MUTEX)
            (pool + SLEEPERS).atomic_add(-1)
            k.call(pool[UNLOCK], pool + MUTEX)

"""The entry point through which XLA calls a CPU kernel, and which shares its tasks among XLA's threads.

Each thread starts on a range of tasks of its own, and then helps with the others'. The caller works too, and
waits only for tasks that have begun, so it never depends on a thread that is busy elsewhere.

Waking a thread takes longer than most kernels run. So a helper waits a moment for the next job in its
mailbox, before it goes back to XLA's pool.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from localneuron.host.cpu_kernels.llvm import Function, Index, Value, Variable

LAUNCH = "localneuron_launch"
# Two words: the bytes of the running graph's temporaries, and the middle of what has huge pages already.
ARENA = "localneuron_arena"
_MAILBOXES = "localneuron_mailboxes"  # A cache line for each helper. It holds a job, or one of these:
_ABSENT, _EMPTY = 0, 1
_CORE_OF_HELPER = 8  # The next word: one more than the core that it waits on, or zero.
_MOST_CORES = 1024
_WAITING_CYCLES = 2**19
_SPINNING_CYCLES = 2**16  # After these, a thread that waits lets others have its core.

# Offsets and values in XLA's xla/ffi/api/c_api.h, version 0.3.
_EXTENSION, _API, _CONTEXT = 8, 16, 24  # In a call frame.
_OPERANDS, _RESULTS, _LIST_SIZE, _LIST_ITEMS = 40, 80, 16, 32
_BUFFER_DATA, _CREATE_ERROR, _SCHEDULE = 24, 48, 136
_ERROR_REQUEST_BYTES, _SCHEDULE_REQUEST_BYTES, _RESOURCE_EXHAUSTED = 28, 40, 8
_EXTENSION_KIND, _METADATA_KIND, _METADATA = 8, 1, 24
_VERSION = {8: 24, 16: 0, 24: 3 << 32}  # In the metadata: the size of the version, no extension, and 0.3.

# A job is on the heap, since a thread may first look at it after the caller has left. The last one frees it.
_USERS, _FINISHED, _TASK, _TASKS, _BUFFERS, _CORE_OF_CALLER, _RANGES = 0, 8, 16, 24, 32, 40, 64
_CACHE_LINE = 64
_FEWEST_BYTES_TO_ADVISE = 2**16
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _MOST_KEPT = -3, -1, 2**26
_MOST_BUFFERS = 96
_HAS_FAILED = 8 * _MOST_BUFFERS  # A word after the pointers to the buffers.
_MOST_ON_STACK = 2**16


@contextmanager
def scratch(code: Function, size: int) -> Iterator[Value]:
    """Allocate memory for one task: on the stack if it is small, and else on the heap."""
    if size <= _MOST_ON_STACK:
        yield code.allocate(f"[{size} x i8]")
        return
    # The C library's aligned_alloc may not reuse a block of its own, and new pages fault.
    memory = code.call("ptr", "malloc", code.constant(size + _CACHE_LINE))
    with code.when(memory.equals(0)):
        (code.parameters[0] + _HAS_FAILED).store(1)
        code.line("ret void")
    yield memory + (0 - memory.cast("ptrtoint", "i64") & _CACHE_LINE - 1)
    code.call("void", "free", memory)


def _work(threads: int) -> Function:
    code = Function("work", "void", ["ptr", "i64"])
    job, own = code.parameters
    tasks = (job + _TASKS).load("i64")
    for turn in code.range(threads):
        owner = (own + turn) % threads
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        finished = Variable(code.constant(0))
        with code.repeat() as goes_on:
            task = first + (job + _RANGES + owner * _CACHE_LINE).fetch_add(1)
            with code.when(task < end):
                code.call("void", (job + _TASK).load("ptr"), (job + _BUFFERS).load("ptr"), task)
                finished.set(finished.get() + 1)
            goes_on.set(task < end)
        (job + _FINISHED).fetch_add(finished.get())
    code.line("ret void")
    return code


def _leave(job: Value) -> None:
    with job.code.when((job + _USERS).fetch_add(-1).equals(1)):
        job.code.call("void", "free", job)


def _mailbox(helper: Value, threads: int) -> Value:
    return helper.code.shared_words(_MAILBOXES, threads * _CACHE_LINE // 8) + helper * _CACHE_LINE


def _replace_mail(mailbox: Value, mail: Index) -> Value:
    """Return the earlier mail. If that is a job, which the helper never took, leave it in its name."""
    earlier = mailbox.exchange(mail)
    with mailbox.code.when(earlier.compare("icmp ugt", _EMPTY)):
        _leave(earlier.cast("inttoptr", "ptr"))
    return earlier


def _cycles(code: Function) -> Value:
    return code.call("i64", "llvm.readcyclecounter")


def _pause(since: Value) -> Value:
    """Wait an instant. Return the cycles that have passed since a count of `_cycles`."""
    code, waited = since.code, _cycles(since.code) - since
    code.call("void", "llvm.x86.sse2.pause")
    with code.when(waited.compare("icmp ugt", _SPINNING_CYCLES)):
        code.call("i32", "sched_yield")
    return waited


def _spreads_out(threads: int) -> bool:
    """Whether each thread can have a core of its own, and this system lets a thread choose it."""
    return hasattr(os, "sched_getaffinity") and threads <= len(os.sched_getaffinity(0))


def _core(code: Function) -> Value:
    return code.call("i32", "sched_getcpu").cast("zext", "i64")


def _move_off(code: Function, core: Value) -> None:
    """Move this thread to another core if it is on that one, and leave it free to run anywhere it could.

    Linux may wake a thread on a busy core while another is idle, and takes milliseconds to part the two.
    """
    allowed, this_thread = code.allocate(f"[{_MOST_CORES // 8} x i8]"), code.constant(0, "i32")
    arguments = this_thread, code.constant(_MOST_CORES // 8), allowed
    with (
        code.when(_core(code).equals(core) & (core < _MOST_CORES)),
        code.when(code.call("i32", "sched_getaffinity", *arguments).equals(0)),
    ):
        bits = (word := allowed + core // 64 * 8).load("i64")
        for choice in bits & (-1 - (code.constant(1) << core % 64)), bits:
            word.store(choice)
            code.call("i32", "sched_setaffinity", *arguments)


def _help(threads: int) -> Function:
    code = Function("help", "void", ["i64"])
    (helper,) = code.parameters
    mailbox, since = _mailbox(helper, threads), Variable(_cycles(code))
    with code.repeat() as goes_on:
        goes_on.set(code.constant(1, "i1"))
        if _spreads_out(threads):
            (mailbox + _CORE_OF_HELPER).store(_core(code) + 1)
        with code.when(mailbox.load_atomic().compare("icmp ne", _EMPTY)):
            job = mailbox.exchange(_EMPTY).cast("inttoptr", "ptr")
            if _spreads_out(threads):
                _move_off(code, (job + _CORE_OF_CALLER).load("i64"))
            code.line(f"call void @work({job}, {helper})")
            _leave(job)
            since.set(_cycles(code))
        with code.when(_pause(since.get()).compare("icmp ugt", _WAITING_CYCLES)):
            goes_on.set(mailbox.exchange_if(_EMPTY, _ABSENT).equals(0))
    (mailbox + _CORE_OF_HELPER).store(0)
    code.line("ret void")
    return code


def _answer_metadata(frame: Value) -> None:
    """Answer the query for the FFI version that XLA makes when a kernel is registered."""
    code, extension = frame.code, (frame + _EXTENSION).load("ptr")
    with code.when(extension.compare("icmp ne", 0)):
        is_metadata = (extension + _EXTENSION_KIND).load("i32").equals(_METADATA_KIND)
        with code.when(is_metadata):
            for offset, value in _VERSION.items():
                ((extension + _METADATA).load("ptr") + offset).store(value)
            code.line("ret ptr null")


def _gather_buffers(frame: Value) -> Value:
    code = frame.code
    buffers = place = code.allocate(f"[{_MOST_BUFFERS + 1} x ptr]")
    (buffers + _HAS_FAILED).store(0)
    for part in (_OPERANDS, _RESULTS):
        count, items = (frame + part + _LIST_SIZE).load("i64"), (frame + part + _LIST_ITEMS).load("ptr")
        with code.when(code.constant(0) < count):  # A formula of constants has no operands.
            for index in code.range(count):
                (place + index * 8).store(((items + index * 8).load("ptr") + _BUFFER_DATA).load("ptr"))
        place += count * 8
    return buffers


def _ask_for_huge_pages(frame: Value, size: Value) -> None:
    """Ask for huge pages for XLA's temporaries, whose page faults otherwise take a fifth of a call.

    XLA maps new memory for each call and does not say where it starts, so the advice covers the size of the
    temporaries on both sides of a result.
    """
    code, arena = frame.code, frame.code.shared_words(ARENA, 2)
    reach = arena.load("i64")
    with code.when((code.constant(0) < reach) & (code.constant(_FEWEST_BYTES_TO_ADVISE) < size)):
        result = ((frame + _RESULTS + _LIST_ITEMS).load("ptr").load("ptr") + _BUFFER_DATA).load("i64")
        with code.when((result - (arena + 8).load("i64") + reach).compare("icmp ugt", reach * 2)):
            (arena + 8).store(result)
            advice = code.constant(mmap.MADV_HUGEPAGE, "i32")
            code.call("i32", "madvise", result - reach & -mmap.PAGESIZE, reach * 2, advice)
            _keep_between_calls(reach)


def _keep_between_calls(size: Value) -> None:
    """Have glibc keep a freed block of this size, if it is up to twice the 32 MiB that it keeps anyway.

    Such a block has too few huge pages to hide the faults at its two ends.
    """
    code = size.code
    with code.when((size - _MOST_KEPT // 2 + 2**12).compare("icmp ult", _MOST_KEPT // 2)):
        for option, limit in (_M_MMAP_THRESHOLD, _MOST_KEPT), (_M_TRIM_THRESHOLD, 2 * _MOST_KEPT):
            code.call("i32", "mallopt", code.constant(option, "i32"), code.constant(limit, "i32"))


def _ask_xla(frame: Value, function: int, size: int, *fields: Index) -> Value:
    """Call a function of XLA's C API. Its request starts with a size and a null extension."""
    request = frame.code.allocate(f"[{2 + len(fields)} x i64]")
    for place, field in enumerate([size, 0, *fields]):
        (request + 8 * place).store(field)
    return frame.code.call("ptr", ((frame + _API).load("ptr") + function).load("ptr"), request)


def _fail_if(frame: Value, condition: Value) -> None:
    code = frame.code
    with code.when(condition):
        message = code.text("no_memory", "Out of memory")
        code.line(f"ret {_ask_xla(frame, _CREATE_ERROR, _ERROR_REQUEST_BYTES, message, _RESOURCE_EXHAUSTED)}")


def _launch(threads: int) -> Function:
    code = Function(LAUNCH, "ptr", ["ptr", "ptr", "i64", "i64"])
    frame, task, tasks, result_bytes = code.parameters
    _answer_metadata(frame)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _ask_for_huge_pages(frame, result_bytes)
    buffers, helpers = _gather_buffers(frame), tasks.at_most(threads) - 1
    job = code.call("ptr", "calloc", code.constant(threads + 1), code.constant(_CACHE_LINE))
    _fail_if(frame, job.equals(0))
    for offset, value in {_USERS: helpers + 1, _TASK: task, _TASKS: tasks, _BUFFERS: buffers}.items():
        (job + offset).store(value)
    with code.when(code.constant(0) < helpers):
        context, task_of_helper = (frame + _CONTEXT).load("ptr"), Value(code, "ptr", "@help")
        if _spreads_out(threads):
            (job + _CORE_OF_CALLER).store(core := _core(code))
        for index in code.range(helpers):
            mailbox = _mailbox(helper := index + 1, threads)
            earlier = _replace_mail(mailbox, job.cast("ptrtoint", "i64"))
            if _spreads_out(threads):
                is_behind = (mailbox + _CORE_OF_HELPER).load_atomic().equals(core + 1)
                with code.when(is_behind & earlier.compare("icmp ugt", _EMPTY)):
                    code.call("i32", "sched_yield")  # So that it can move.
            with code.when(earlier.equals(_ABSENT)):
                error = _ask_xla(frame, _SCHEDULE, _SCHEDULE_REQUEST_BYTES, context, task_of_helper, helper)
                with code.when(error.compare("icmp ne", 0)):  # There is no pool, so the caller does it all.
                    _replace_mail(mailbox, _ABSENT)
    code.line(f"call void @work({job}, i64 0)")
    since = _cycles(code)
    with code.repeat() as goes_on:
        goes_on.set(is_unfinished := (job + _FINISHED).load_atomic() < tasks)
        with code.when(is_unfinished):
            _pause(since)
    _leave(job)
    _fail_if(frame, (buffers + _HAS_FAILED).load("i64").equals(1))
    code.line("ret ptr null")
    return code


def launcher(threads: int) -> list[Function]:
    """Return the functions that all kernels share."""
    return [_work(threads), _help(threads), _launch(threads)]


def work_of(name: str) -> str:
    """Name the two words that an entry point reads: the address of its task, and the number of tasks."""
    return f"{name}_work"


def entry(name: str, result_bytes: int) -> Function:
    code = Function(name, "ptr", ["ptr"])
    work = code.shared_words(work_of(name), 2)
    arguments = code.parameters[0], work.load("ptr"), (work + 8).load("i64"), code.constant(result_bytes)
    code.line(f"ret {code.call('ptr', LAUNCH, *arguments)}")
    return code

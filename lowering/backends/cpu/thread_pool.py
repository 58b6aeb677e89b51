"""Generates the thread pool. `devir.runtime.plan.CpuCode` states its interface.

A launch is cut into tasks, and each thread is dealt a range of them. A thread takes tasks from the front of
its own range, and then from the back of the others'. So threads keep to the same data from one launch to
the next, and no launch waits for a thread that is asleep or descheduled unless that thread holds a task.

A thread that waits spins for a while and then sleeps. It never yields: on a busy core that gives up the rest
of its time slice, whereas a sleeper keeps its share and is woken when the others can use it.
"""

from __future__ import annotations

from collections.abc import Callable

from devir.dialect.mlir import func, ir, llvm
from devir.lowering.backends.cpu.function import CpuFunctionBuilder, KernelModule
from devir.lowering.codegen.function import Buffer
from devir.lowering.codegen.pointers import POINTER, Pointer
from devir.lowering.codegen.value import Value, emit, vector_type
from devir.runtime.dtypes import DType
from devir.runtime.plan import FAULT_SLOT

# The pool is an array of words. What different threads write lies 128 bytes apart.
_LINE = 16
_THREADS, _OWNED, _PENDING, _SLEEPERS, _WAKE_WORKERS, _WAKE_CALLER, _SEATS = (
    line * _LINE for line in range(7)
)
_IS_ENDING = _THREADS + 1
# A thread's seat. Its range holds the first task in the low half, and the end in the high half.
_RANGE, _KERNEL, _FRAME, _SLOTS, _ITEMS, _GRAIN, _POOL, _NUMBER, _HANDLE = range(9)

_MAX_TASKS = 1 << 20
# It is added to the count of pending tasks.
_CALLER_SLEEPS = 1 << 32
_SPINS_PER_LOOK = 256
_SPIN_NS = 300_000

_WORD, _WORDS = DType.int64, Buffer(DType.int64, exclusive=False)
_ORDER = llvm.AtomicOrdering.seq_cst


def define_pool(module: KernelModule) -> None:
    _define_invoke(module)
    _define_work(module)
    _define_worker(module)
    _define_destroy(module)
    _define_create(module)
    _define_share(module)
    _define_run(module)


def _read(word: Pointer) -> Value:
    return Value(word.code, llvm.load(vector_type("i64"), word.value, alignment=8, ordering=_ORDER), _WORD)


def _write(word: Pointer, value: Value | int) -> None:
    llvm.store(word.code.integer(value).value, word.value, alignment=8, ordering=llvm.AtomicOrdering.release)


def _update(word: Pointer, how: llvm.AtomicBinOp, value: Value | int) -> Value:
    return Value(word.code, llvm.atomicrmw(how, word.value, word.code.integer(value).value, _ORDER), _WORD)


def _swapped(word: Pointer, expected: Value, value: Value) -> Value:
    pair = llvm.cmpxchg(word.value, expected.value, value.value, _ORDER, _ORDER)
    return Value(word.code, llvm.extractvalue(vector_type("i1"), pair, [1]), DType.bool)


def _pause(code: CpuFunctionBuilder) -> None:
    if code.target.architecture == "x86_64":
        code.call("llvm.x86.sse2.pause")
    else:
        code.call("llvm.aarch64.hint", code.constant(1, DType.int32))


def _now(code: CpuFunctionBuilder) -> Value:
    time, monotonic = code.stack(_WORD, 2), code.constant(1, DType.int32)
    code.call("clock_gettime", monotonic, time, result=DType.int32)
    return time[0] * 1_000_000_000 + time[1]


def _spin_while(code: CpuFunctionBuilder, is_waiting: Callable[[], Value]) -> Value:
    """Whether it gave up, which it does after about `_SPIN_NS`. A short wait never reads the clock."""
    spins, start, waited = code.variable(0), code.variable(0), code.variable(0)
    with code.repeat_while(lambda: is_waiting() & (waited.get() < _SPIN_NS)):
        _pause(code)
        spins.set(spins.get() + 1)
        with code.when((spins.get() % _SPINS_PER_LOOK).eq(0)):
            now = _now(code)
            start.set(spins.get().eq(_SPINS_PER_LOOK).where(now, start.get()))
            waited.set(now - start.get())
    return waited.get() >= _SPIN_NS


def _sleep(semaphore: Pointer) -> None:
    code = semaphore.code
    # A signal interrupts the wait.
    with code.repeat_while(lambda: code.call("sem_wait", semaphore, result=DType.int32).ne(0)):
        pass


def _wake(semaphore: Pointer) -> None:
    semaphore.code.call("sem_post", semaphore, result=DType.int32)


def _seat(pool: Pointer, number: Value) -> Pointer:
    return pool + (number * _LINE + _SEATS)


def _remaining(tasks: Value) -> Value:
    return (tasks >> 32) - (tasks & 0xFFFFFFFF)


def _define_invoke(module: KernelModule) -> None:
    with module.function("invoke", [_WORD] * 5) as code:
        kernel, frame, slots, begin, end = code.arguments
        pointers = [Pointer.at(address, _WORD).value for address in (kernel, frame, slots)]
        llvm.call(None, [*pointers, begin.value, end.value], [], [])


def _define_work(module: KernelModule) -> None:
    """Runs tasks until none is left to take."""
    with module.function("work", [_WORDS, _WORD], inline=False) as code:
        pool, me = code.arguments
        finished = code.variable(0)
        with code.loop(0, pool[_THREADS]) as distance:
            seat = _seat(pool, (me + distance) % pool[_THREADS])
            seen = code.variable(_read(seat + _RANGE))
            with code.repeat_while(lambda: _remaining(seen.get()) > 0):
                tasks, own = seen.get(), distance.eq(0)
                count = (_remaining(tasks) + 1) >> 1
                # The launch cannot end while this thread holds tasks, so only then is the seat read.
                with code.when(
                    _swapped(seat + _RANGE, tasks, own.where(tasks + count, tasks - (count << 32)))
                ):
                    first = own.where(tasks & 0xFFFFFFFF, (tasks >> 32) - count)
                    begin, end = first * seat[_GRAIN], ((first + count) * seat[_GRAIN]).least(seat[_ITEMS])
                    code.call("invoke", seat[_KERNEL], seat[_FRAME], seat[_SLOTS], begin, end)
                    finished.set(finished.get() + count)
                seen.set(_read(seat + _RANGE))
        with code.when(finished.get() > 0):
            pending = _update(pool + _PENDING, llvm.AtomicBinOp.sub, finished.get()) - finished.get()
            with code.when(pending.eq(_CALLER_SLEEPS)):
                _wake(pool + _WAKE_CALLER)


def _define_worker(module: KernelModule) -> None:
    with module.function("worker", [_WORDS], result=_WORD) as code:
        (seat,) = code.arguments
        pool = Pointer.at(seat[_POOL], _WORD)

        def has_tasks() -> Value:
            return _remaining(_read(seat + _RANGE)) > 0

        def work_if_any() -> None:
            with code.when(has_tasks()):
                code.call("work", pool, seat[_NUMBER])

        with code.repeat_while(lambda: _read(pool + _IS_ENDING).eq(0)):
            with code.when(_spin_while(code, lambda: ~has_tasks())):
                _update(pool + _SLEEPERS, llvm.AtomicBinOp.add, 1)
                # A launch may have come too early to see this sleeper.
                work_if_any()
                _sleep(pool + _WAKE_WORKERS)
            work_if_any()
        code.returned = code.integer(0)


def _define_destroy(module: KernelModule) -> None:
    with module.function("devir_pool_destroy", [_WORDS], exported=True) as code:
        (pool,) = code.arguments
        _write(pool + _IS_ENDING, 1)
        with code.loop(1, pool[_THREADS]):
            _wake(pool + _WAKE_WORKERS)
        with code.loop(1, pool[_THREADS]) as number:
            code.call("pthread_join", _seat(pool, number)[_HANDLE], 0, result=DType.int32)
        code.call("free", pool)


def _define_create(module: KernelModule) -> None:
    with module.function("devir_pool_create", [_WORD], result=_WORD, exported=True) as code:
        (threads,) = code.arguments
        words = threads * _LINE + _SEATS
        address = code.variable(code.call("aligned_alloc", _LINE * 8, words * 8, result=_WORD))
        pool, zero = Pointer.at(address.get(), _WORD), code.constant(0, DType.int32)
        with code.when(address.get().ne(0)):
            with code.loop(0, words) as word:
                pool[word] = 0
            pool[_THREADS] = 1
            for semaphore in (_WAKE_WORKERS, _WAKE_CALLER):
                code.call("sem_init", pool + semaphore, zero, zero, result=DType.int32)
            signature = ir.FunctionType.get([vector_type(POINTER)], [vector_type("i64")])
            worker = emit(
                "builtin.unrealized_conversion_cast", vector_type(POINTER), func.constant(signature, "worker")
            )
            has_failed = code.variable(code.constant(False, DType.bool))
            with code.repeat_while(lambda: (pool[_THREADS] < threads) & ~has_failed.get()):
                number, start = pool[_THREADS], Pointer(code, worker, _WORD)
                seat = _seat(pool, number)
                seat[_POOL], seat[_NUMBER] = pool.address(), number
                error = code.call("pthread_create", seat + _HANDLE, 0, start, seat, result=DType.int32)
                has_failed.set(error.ne(0))
                pool[_THREADS] = error.eq(0).where(number + 1, number)
            with code.when(has_failed.get()):
                code.call("devir_pool_destroy", pool)
                address.set(0)
        code.returned = address.get()


def _define_share(module: KernelModule) -> None:
    """Runs one launch on all threads."""
    with module.function("share", [_WORDS, *[_WORD] * 5]) as code:
        pool, kernel, frame, slots, items, grain = code.arguments
        grain = grain.greatest(items // _MAX_TASKS + 1)
        tasks, threads = (items + grain - 1) // grain, pool[_THREADS]
        _write(pool + _PENDING, tasks)
        with code.loop(0, threads) as number:
            seat = _seat(pool, number)
            seat[_KERNEL], seat[_FRAME], seat[_SLOTS], seat[_ITEMS], seat[_GRAIN] = (
                kernel,
                frame,
                slots,
                items,
                grain,
            )
            first, end = ((at * tasks + threads - 1) // threads for at in (number, number + 1))
            _write(seat + _RANGE, first | (end << 32))
        llvm.fence(_ORDER)
        with (
            code.when(_read(pool + _SLEEPERS) > 0),
            code.loop(0, _update(pool + _SLEEPERS, llvm.AtomicBinOp.xchg, 0)),
        ):
            _wake(pool + _WAKE_WORKERS)
        code.call("work", pool, 0)
        with (
            code.when(_spin_while(code, lambda: _read(pool + _PENDING) > 0)),
            code.when(_update(pool + _PENDING, llvm.AtomicBinOp.add, _CALLER_SLEEPS) > 0),
        ):
            _sleep(pool + _WAKE_CALLER)


def _define_run(module: KernelModule) -> None:
    with module.function("devir_run", [_WORDS] * 3, result=_WORD, exported=True) as code:
        pool, frame, commands = code.arguments
        cursor, position, owns = code.variable(0), code.variable(0), code.variable(0)
        frame[FAULT_SLOT] = 0
        with code.repeat_while(lambda: commands[cursor.get()].ne(0) & frame[FAULT_SLOT].eq(0)):
            command = commands + cursor.get()
            items, grain = frame[command[1]], frame[command[2]]
            launch = command[0], frame.address(), (command + 4).address()
            worth_sharing = (items >= grain * 2) & (pool[_THREADS] > 1)
            # A caller that finds the pool in use computes alone rather than wait.
            with code.when(worth_sharing & owns.get().eq(0)):
                owns.set(_swapped(pool + _OWNED, code.integer(0), code.integer(1)).cast(_WORD))
            shares = worth_sharing & owns.get().ne(0)
            with code.when(shares):
                code.call("share", pool, *launch, items, grain)
            with code.when(~shares & (items > 0)):
                code.call("invoke", *launch, 0, items)
            cursor.set(cursor.get() + command[3] + 4)
            position.set(position.get() + 1)
        with code.when(owns.get().ne(0)):
            _write(pool + _OWNED, 0)
        code.returned = frame[FAULT_SLOT].eq(0).where(0, position.get())

"""Loader processes: forks of the driver that read a user's Dataset, so that it is never pickled or sent to a worker."""

import atexit
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import NamedArrays
from sealtune_objectives.training.sequential import preserve_random_state, seed_libraries
from sealtune_objectives.user_errors import WorkerTraceback, serialize_exception

T = TypeVar("T")
R = TypeVar("R")
# A pass over a Dataset uses processes only if they recover the time for forking and for sending each result back.
_MIN_SECONDS_PER_CALL, _MIN_SECONDS_PER_PASS = 0.02, 2


@dataclass(frozen=True)
class AugmentedRows:
    """The development rows of a Dataset with random augmentation. Each read gives new values."""

    read: Callable[[tuple[Array, int]], NamedArrays]
    """Maps row indices and a seed to the rows."""
    prefetch_count: int
    """The number of calls of `read` that can run concurrently. If it is 0, `read` runs in the calling thread."""

    def take(self, indices: Array) -> NamedArrays:
        return self.read((indices, random.getrandbits(63)))


def read_seeded(take: Callable[[Array], NamedArrays], request: tuple[Array, int]) -> NamedArrays:
    """Read rows with the global generators seeded, so that their augmentation does not depend on who reads them."""
    indices, seed = request
    with preserve_random_state():
        seed_libraries(seed)
        return take(indices)


class LoaderPool:
    """Serves calls of `function` from forked processes, over a Unix socket.

    The attribute `call` holds only the socket's path, so it can be pickled and sent to a worker.
    """

    def __init__(self, function: Callable[[Any], Any], process_count: int) -> None:
        """With `process_count=0`, a thread of this process runs `function`."""
        self._directory = tempfile.TemporaryDirectory(prefix="sealtune-", dir="/tmp")  # a socket's path must be short
        path = f"{self._directory.name}/loader"
        self.call: Callable[[Any], Any] = partial(_call_loader, path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        context = multiprocessing.get_context("fork")
        arguments = (self._listener, function)
        self._processes = [context.Process(target=_run_loader, args=arguments) for _ in range(process_count)]
        for process in self._processes:
            process.start()
        atexit.register(self.close)  # at exit, `multiprocessing` would wait for the processes indefinitely
        if process_count:
            self._listener.close()  # so that a call fails, instead of blocking, once every process has exited
        else:
            threading.Thread(target=_serve_calls, args=arguments, daemon=True).start()

    def close(self) -> None:
        atexit.unregister(self.close)
        for process in self._processes:
            process.kill()
            process.join()
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self._directory.cleanup()


def iter_prefetched(function: Callable[[T], R], arguments: Iterable[T], count: int) -> Generator[R, None, None]:
    """Like `map`, but threads compute the next `count` results while the caller uses the current one."""
    if not count:
        yield from map(function, arguments)
        return
    executor = ThreadPoolExecutor(count)
    futures = deque[Future[R]]()
    try:
        for argument in arguments:
            futures.append(executor.submit(function, argument))
            if len(futures) > count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def map_in_loaders(function: Callable[[T], R], arguments: Sequence[T], process_count: int) -> Iterator[R]:
    """Like `map`, but in loader processes if the first call shows that they are faster."""
    start = time.perf_counter()
    results = [function(argument) for argument in arguments[:1]]
    seconds = time.perf_counter() - start
    yield from results
    done_count = len(results)
    is_slow = seconds >= _MIN_SECONDS_PER_CALL and seconds * (len(arguments) - 1) >= _MIN_SECONDS_PER_PASS
    if process_count > 1 and is_slow:
        # After an error this process continues: the Dataset may not work in a fork, and a real error is raised again.
        with suppress(Exception), closing(LoaderPool(function, process_count)) as pool:
            for result in iter_prefetched(pool.call, arguments[1:], process_count):
                yield result
                done_count += 1
    yield from map(function, arguments[done_count:])


def _call_loader(path: str, argument: Any) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            connection.sendall(pickle.dumps(argument))
            with connection.makefile("rb") as stream:
                result, failure = pickle.load(stream)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise RuntimeError(
            f"A loader process exited or cannot be reached ({type(error).__name__}: {error}). If it ran out of memory, "
            f"reduce `loader_workers`. If the Dataset does not work in a forked process, set `loader_workers=0`."
        ) from None
    if failure is None:
        return result
    recreate_error, traceback_text = failure
    raised = pickle.loads(recreate_error)() if recreate_error else RuntimeError(traceback_text)
    raise raised from WorkerTraceback(f"\n{traceback_text}")


def _serve_calls(listener: socket.socket, function: Callable[[Any], Any]) -> None:
    """Answer one call per connection, until `listener` is shut down. An idle process accepts the next connection."""
    with suppress(OSError):
        while True:
            connection, _ = listener.accept()
            with suppress(OSError, EOFError), connection, connection.makefile("rwb") as stream:  # the caller may exit
                argument = pickle.load(stream)
                response: tuple[Any, Any]
                try:
                    response = function(argument), None
                except Exception as error:
                    response = None, (serialize_exception(error), traceback.format_exc())
                pickle.dump(response, stream, protocol=5)


def _run_loader(listener: socket.socket, function: Callable[[Any], Any]) -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
        os._exit(0)

    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the driver terminates its loaders
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork
    _reopen_files()
    _serve_calls(listener, function)


def _reopen_files() -> None:
    """Give this process its own offset in each open file. Forks share offsets, so `seek` and `read` would race."""
    import fcntl

    for path in list(Path("/proc/self/fd").glob("*")):
        descriptor = int(path.name)
        with suppress(OSError):
            if descriptor > 2 and path.is_file():
                reopened = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, descriptor)
                os.close(reopened)

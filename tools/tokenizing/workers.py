"""Maps a function over a stream on every core, in order, holding only a few items for each core."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

SIGNALS = {signal.SIGINT, signal.SIGTERM}


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or the exception in its place."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


def serve(function: Callable[[Any], Any], pipe: Connection, inherited: list[Connection]) -> None:
    """Ends when the parent's end of the pipe closes, however the parent ends."""
    for other in inherited:
        other.close()
    with suppress(EOFError, OSError):
        while True:
            pipe.send(attempt(function, pipe.recv()))


class Workers:
    """Forked processes, so they share the loaded tokenizer. They start as they are needed."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._processes: dict[Connection, BaseProcess] = {}
        self._idle: list[Connection] = []
        self.busy: dict[Any, int] = {}  # The number of the item that each has.

    def _start(self) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(
            target=serve, args=(self._function, theirs, [ours, *self._processes])
        )
        # The worker keeps the signals blocked: the parent handles them, and ends it.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            with warnings.catch_warnings():
                # About forking beside threads. They are pyarrow's, which no worker calls.
                warnings.simplefilter("ignore", DeprecationWarning)
                process.start()
            self._processes[ours] = process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()
        return ours

    def send(self, number: int, item: Any) -> None:
        pipe = self._idle.pop() if self._idle else self._start()
        self.busy[pipe] = number
        with suppress(ConnectionError):  # `receive` reports a worker that has died.
            pipe.send(item)

    def receive(self) -> tuple[int, Any]:
        pipe: Any = wait(list(self.busy))[0]
        try:
            result = pipe.recv()
        except (EOFError, OSError) as error:
            raise ChildProcessError(
                "A worker process was killed, perhaps for lack of memory"
            ) from error
        self._idle.append(pipe)
        return self.busy.pop(pipe), result

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for pipe, process in self._processes.items():
            process.join()
            pipe.close()


def parallel_map(
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Generator[Result, None, None]:
    """An exception, of `function` or of `items`, is raised in its turn. Close the generator."""
    cores = len(os.sched_getaffinity(0))
    workers = Workers(function)
    results: dict[int, Any] = {}
    sent = 0
    try:
        upcoming = attempt(next, items)  # It is read while the workers are busy.
        for number in count():
            while True:
                if isinstance(upcoming, Exception):
                    results[sent] = upcoming
                elif len(workers.busy) < cores and sent - number < 4 * cores:
                    workers.send(sent, upcoming)
                    sent, upcoming = sent + 1, attempt(next, items)
                    continue
                if number in results:
                    break
                finished, result = workers.receive()
                results[finished] = result
            result = results.pop(number)
            if isinstance(result, StopIteration):
                return
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        workers.close()

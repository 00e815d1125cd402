"""Scanning many files at once. The result, and the first error, are those of a scan in order.

Drivers, which are threads that mostly wait, hand the work to an executor and piece it together.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from shardstream.indexer.journal import Journal
from shardstream.indexer.progress import progress
from shardstream.indexer.scanning import PIECE_BYTES, Large, Piece, Scanner
from shardstream.manifest.model import Indexed
from shardstream.storage.store import File, is_url

T = TypeVar("T")

_CLUSTER_DRIVERS = 256
_REMOTE_THREADS = 16


def scan_files(
    scanner: Scanner,
    files: Sequence[File],
    journal: Journal,
    workers: int,
    executor: Executor | None,
) -> None:
    """Adds every file to the journal. The kernels release the GIL, so threads serve as workers."""
    remote = any(is_url(file.path) for file in files)
    with ExitStack() as stack:
        advance = stack.enter_context(progress("Indexing", sum(file.size for file in files)))
        if executor is None:
            threads = max(workers, _REMOTE_THREADS * remote)
            run = _Run(scanner, stack.enter_context(ThreadPoolExecutor(threads)), journal, advance)
            run.scanner = replace(scanner, tick=run.tick)
        else:
            threads, run = _CLUSTER_DRIVERS // 2, _Run(scanner, executor, journal, advance)
        drivers = ThreadPoolExecutor(2 * threads, "shardstream-indexer")
        # A cluster's running tasks cannot be stopped, and are not waited for.
        stack.callback(drivers.shutdown, wait=executor is None, cancel_futures=True)
        stack.callback(run.stop)
        most = max(min(8 if remote else 256, len(files) // (4 * threads)), 1)
        for group, _ in zip(
            groups := _groups(files, most), drivers.map(run.drive, groups), strict=True
        ):
            if executor:
                advance(sum(file.size for file in group))


def _groups(files: Sequence[File], most: int) -> list[list[File]]:
    """Small files go together, so that a task outweighs its handing over."""
    groups: list[list[File]] = []
    size = PIECE_BYTES
    for file in files:
        if size + file.size >= PIECE_BYTES or len(groups[-1]) == most:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


class _Run:
    def __init__(
        self, scanner: Scanner, executor: Executor, journal: Journal, advance: Callable[[int], None]
    ) -> None:
        self.scanner = scanner
        self._executor = executor
        self._journal = journal
        self._advance = advance
        self._lock = threading.Lock()
        self._stopped = False
        self._futures: set[Future[Any]] = set()

    def tick(self, done: int) -> None:
        if self._stopped:
            raise CancelledError
        self._advance(done)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for future in list(self._futures):
            future.cancel()

    def drive(self, files: list[File]) -> None:
        results = self._submit(partial(self.scanner.files, files)).result()
        finished = [self._stitch(one) if isinstance(one, Large) else one for one in results]
        with self._lock:
            self.tick(0)
            self._journal.add(finished)

    def _stitch(self, large: Large) -> Indexed:
        def scan(number: int, start: int | None) -> Future[Piece | None]:
            return self._submit(partial(self.scanner.piece, large, number, start))

        guesses = [scan(number, None if number else 0) for number in range(large.pieces)]
        whole = Piece(0, joins=True)
        for number, guess in enumerate(guesses):
            if not whole.joins:
                guess.cancel()
                guess = scan(number, whole.stop)
            piece = guess.result()
            assert piece
            whole.extend(piece, large.file.path)
        return self.scanner.finish(large.file, None, large.header, whole)

    def _submit(self, task: Callable[[], T]) -> Future[T]:
        with self._lock:
            self.tick(0)
            future = self._executor.submit(task)
            self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

"""Scanning many files at once, with the same result and the same first error as a scan in order.

An executor does the scanning. "Driver" threads, which mostly wait, submit its tasks, join the
segments of large files, and add the results to the journal.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from shardstream._locks import Lock
from shardstream.indexer.journal import Journal
from shardstream.indexer.progress import progress
from shardstream.indexer.scan import SEGMENT_BYTES, LargeFile, Scanner, Segment
from shardstream.indexer.small_files import scan_group
from shardstream.manifest.entries import FileIndex
from shardstream.storage.filesystem import File, is_url
from shardstream.storage.waiting import RequestThreads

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
    """Scans `files` into the journal, on `executor` if there is one, and else on `workers` threads.

    Threads are enough, because the C scanners release the GIL.
    """
    in_process, remote = executor is None, any(is_url(file.path) for file in files)
    with ExitStack() as stack:
        advance = stack.enter_context(progress("Indexing", sum(file.size for file in files)))
        threads = max(workers, _REMOTE_THREADS * remote) if in_process else _CLUSTER_DRIVERS // 2
        pool = stack.enter_context(RequestThreads(threads)) if executor is None else executor
        job = _ParallelScan(scanner, pool, journal, advance)
        if in_process:  # Only threads of this process can report progress, or be stopped.
            job.scanner = replace(scanner, report=job.report)
        drivers = RequestThreads(2 * threads, "shardstream-indexer")
        # A cluster's running tasks cannot be stopped, and are not waited for.
        stack.callback(drivers.shutdown, wait=in_process, cancel_futures=True)
        stack.callback(job.stop)
        for ours in (pool, drivers):
            if isinstance(ours, RequestThreads):
                stack.callback(ours.stopped.set)
        most = max(min(8 if remote else 256, len(files) // (4 * threads)), 1)
        groups = _groups(files, most)
        for group, _ in zip(groups, drivers.map(job.drive, groups), strict=True):
            if not in_process:
                advance(sum(file.size for file in group))


def _groups(files: Sequence[File], most: int) -> list[list[File]]:
    """Groups up to `most` small files, so that each task is worth the cost of sending it."""
    groups: list[list[File]] = []
    size = SEGMENT_BYTES
    for file in files:
        if size + file.size >= SEGMENT_BYTES or len(groups[-1]) == most:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


class _ParallelScan:
    """The state that the driver threads share, with which all their tasks can be stopped."""

    def __init__(
        self, scanner: Scanner, executor: Executor, journal: Journal, advance: Callable[[int], None]
    ) -> None:
        self.scanner = scanner
        self._executor = executor
        self._journal = journal
        self._advance = advance
        self._lock = Lock()
        self._stopped = False
        self._futures: set[Future[Any]] = set()

    def report(self, done: int) -> None:
        """Adds `done` bytes to the progress bar, or raises if the scan has been stopped."""
        if self._stopped:
            raise CancelledError
        self._advance(done)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for future in list(self._futures):
            future.cancel()

    def drive(self, files: list[File]) -> None:
        """Has one group of files scanned, and adds them to the journal."""
        results = self._submit(partial(scan_group, self.scanner, files)).result()
        finished = [self._scan_large(one) if isinstance(one, LargeFile) else one for one in results]
        with self._lock:
            self.report(0)
            self._journal.add(finished)

    def _scan_large(self, large: LargeFile) -> FileIndex:
        """Scans all of a file's segments at once, then again any whose start was guessed wrong."""

        def scan(file: LargeFile, number: int, start: int | None) -> Future[Segment | None]:
            return self._submit(partial(self.scanner.scan_segment, file, number, start))

        guesses = [scan(large, number, None if number else 0) for number in range(large.segments)]
        whole = Segment(0, meets_next=True)
        for number, guess in enumerate(guesses):
            if not whole.meets_next:
                guess.cancel()
                guess = scan(large.after(whole), number, whole.stop)
            segment = guess.result()
            assert segment
            whole.extend(segment, large.file.path)
        return self.scanner.finish(large.file, None, large.header, whole)

    def _submit(self, task: Callable[[], T]) -> Future[T]:
        with self._lock:
            self.report(0)
            future = self._executor.submit(task)
            self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

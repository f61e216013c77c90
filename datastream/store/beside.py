"""Running one job on a second thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")


def run_into(future: Future[_Result], job: Callable[[], _Result]) -> None:
    """Run a job, and give a future its result or its error."""
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


@contextmanager
def beside(job: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    """Run a job while the block runs, and wait for it. An executor would refuse it once the main thread has ended."""
    future: Future[_Result] = Future()
    thread = threading.Thread(target=run_into, args=(future, job), name="datastream-beside")
    thread.start()
    try:
        yield future
    finally:
        thread.join()

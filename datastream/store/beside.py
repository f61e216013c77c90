"""Running one job on a second thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")


@contextmanager
def beside(job: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    """Run a job while the block runs, and wait for it. An executor would refuse it once the main thread has ended."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="datastream-beside")
    thread.start()
    try:
        yield future
    finally:
        thread.join()

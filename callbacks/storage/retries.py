"""One request to a store: retried if it fails, given up if the store falls silent, and explained in a StoreError."""

import errno
import os
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

import fsspec

from ..errors import StoreError

PATIENCE = 60.0  # The seconds for which a store may be silent.
PROBE_AFTER = 10.0  # The seconds of silence in a transfer after which the store is asked whether it is there.
RETRY_WAITS = (0.5, 1.0, 2.0, 4.0)  # The seconds before each further try.
SLOWEST = 50_000  # Bytes a second. A slower transfer may be given up even though the store answers other requests.
_UNREPORTED = 500 << 20  # The bytes that s3fs sends between two reports of progress.

T = TypeVar("T")


class _NoAnswer(Exception):
    """A request that was given up."""


class TransferProgress(fsspec.Callback):
    """Notes when a transfer last moved, and passes the bytes so far to `report`."""

    def __init__(self) -> None:
        super().__init__()
        self.report: Callable[[int], object] | None = None
        self.moved_at = time.monotonic()

    def call(self, *_: Any, **__: Any) -> None:
        self.moved_at = time.monotonic()
        if self.report:
            self.report(self.value)


def start_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread. An executor's thread would keep the process from exiting on a second Ctrl-C."""
    future: Future[T] = Future()

    def main() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=main, daemon=True).start()
    return future


def request(
    action: str,
    attempt: Callable[[TransferProgress], T],
    retries: bool = True,
    size: int = 0,
    probe: Callable[[], object] | None = None,
) -> T:
    """The result of `attempt`, which runs on a thread so that it can be given up.

    Args:
        action: What it does, as the words after "Cannot" in an error.
        attempt: Makes the request once.
        retries: Whether to try again after a failure that may pass.
        size: About how many bytes it moves.
        probe: Makes a short request. A client may report nothing for long on a slow link, so a silent transfer goes
            on while the store answers this, for as long as the slowest link would need.
    """
    waits = list(RETRY_WAITS) if retries else []
    while True:
        progress = TransferProgress()
        future = start_thread(partial(attempt, progress))
        error = _wait_for(future, progress, size, probe)
        if error is None:
            return future.result()
        if not waits or isinstance(error, _NoAnswer) or _is_permanent(error):
            denied = isinstance(error, PermissionError) or http_status(error) in (401, 403)
            raise StoreError(f"Cannot {action}: {_reason(error)}.", _reason(error), denied)
        time.sleep(waits.pop(0))


def http_status(error: BaseException) -> int | None:
    """The HTTP status in one of aiohttp's errors."""
    return getattr(error, "status", None)


def _wait_for(
    future: Future[Any], progress: TransferProgress, size: int, probe: Callable[[], object] | None
) -> BaseException | None:
    """Wait until a request ends or must be given up, and return its error if it has one."""
    answered_at = time.monotonic()
    probing: Future[object] | None = None
    while not wait([future], timeout=0.2).done:
        now = time.monotonic()
        if probing and probing.done():
            error, probing = probing.exception(), None
            if error is None or _is_permanent(error):
                answered_at = now
        stalled_for = now - progress.moved_at
        silent_for = min(stalled_for, now - answered_at)
        if silent_for > PATIENCE or stalled_for > PATIENCE + min(size, _UNREPORTED) / SLOWEST:
            return _NoAnswer(f"no answer for {PATIENCE:g} seconds")
        if probe and probing is None and silent_for > PROBE_AFTER:
            probing = start_thread(probe)
    return future.exception()


def _is_permanent(error: BaseException) -> bool:
    """Whether the error is the store's answer, which another try would not change."""
    status = http_status(error)
    if status:
        return status < 500 and status not in (408, 429)
    is_refusal = isinstance(error, FileNotFoundError | FileExistsError | PermissionError)
    return is_refusal or getattr(error, "errno", None) in (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _reason(error: BaseException) -> str:
    """The cause in a few words. A store's own message is left out, since it may quote a key."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict) and response.get("Error", {}).get("Code"):  # S3's, such as NoSuchBucket.
        return f"the store answered {response['Error']['Code']}"
    if http_status(error):
        return f"the server answered {http_status(error)}"
    if isinstance(error, _NoAnswer):
        return str(error)
    if type(error).__name__ == "ClientPayloadError":
        return "the transfer was not completed"
    if isinstance(error, OSError) and error.errno in errno.errorcode and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno or 0)
    return type(error).__name__

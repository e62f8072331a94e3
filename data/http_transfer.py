"""A resumable HTTP download of one file."""

import os
import re
import time
from http import HTTPStatus
from pathlib import Path

import requests
from urllib3.exceptions import HTTPError, ReadTimeoutError

from ..utils.progress import show_progress

# A host has stalled if it sends less than MIN_BYTES_PER_TIMEOUT within TIMEOUT_SECONDS.
TIMEOUT_SECONDS = 30.0
MIN_BYTES_PER_TIMEOUT = 2**18
CHUNK_BYTES = 2**18
CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
TRANSIENT_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)}
STALLED = "the transfer stalled"


class TransferError(Exception):
    """A failed download from one URL. If `is_transient`, another attempt at that URL may succeed."""

    def __init__(self, message: str, is_transient: bool) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class _InterruptedError(TransferError):
    """The connection closed before the end of the file."""


class PartialFile:
    """The bytes of `target` received so far. They persist between processes. The caller holds the lock of `target`."""

    def __init__(self, target: Path, sha256: str | None, max_size: int) -> None:
        self.path = target.with_name(f".{target.name}.download")
        self._version_path = target.with_name(f".{target.name}.version")
        self._target, self._sha256, self._max_size = target, sha256, max_size

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def download_remainder(self, url: str, label: str) -> bool:
        """Complete the file from `url`, reconnecting as long as that makes progress.

        Returns:
            Whether the file was assembled from more than one response.

        Raises:
            TransferError: If the host fails or stalls. The bytes received so far are kept.
        """
        while True:
            previous_size = self.size
            try:
                return self._request_remainder(url, label)
            except _InterruptedError:
                if self.size < previous_size + MIN_BYTES_PER_TIMEOUT:
                    raise

    def commit(self) -> None:
        """Move the complete file to its target."""
        with self.path.open("rb+") as file:
            os.fsync(file.fileno())
        self.path.replace(self._target)
        self.discard()

    def discard(self) -> None:
        """Remove the bytes received so far."""
        self.path.unlink(missing_ok=True)
        self._version_path.unlink(missing_ok=True)

    def _request_remainder(self, url: str, label: str) -> bool:
        offset = self.size
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        try:
            with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
                status = response.status_code
                if not response.ok and not (offset and status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                    raise TransferError(f"HTTP {status}", is_transient=status in TRANSIENT_STATUSES)
                if status == HTTPStatus.OK:  # also the answer of a server that ignores `Range`
                    self._write_body(response, label, 0)
                    return False
                if offset and self._is_continuation(response):
                    self._write_body(response, label, offset)
                    return True
        except requests.ReadTimeout, ReadTimeoutError:
            raise TransferError(STALLED, is_transient=True) from None
        except HTTPError:
            raise _InterruptedError("the transfer was interrupted", is_transient=True) from None
        except ValueError:
            raise TransferError("not an http or https URL", is_transient=False) from None
        except requests.RequestException:
            raise TransferError("no connection", is_transient=True) from None
        if not offset:
            raise TransferError(f"HTTP {status}", is_transient=False)
        self.discard()
        return self._request_remainder(url, label)

    def _identify_version(self, response: requests.Response, total_size: str) -> str:
        """Identify the remote file. With a checksum, any host's copy continues any other's."""
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return f"{self._sha256 or validator} {total_size}"

    def _is_continuation(self, response: requests.Response) -> bool:
        match = CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not match or int(match[1]) != self.size or not self._version_path.exists():
            return False
        return self._version_path.read_text("utf-8") == self._identify_version(response, match[2])

    def _write_body(self, response: requests.Response, label: str, offset: int) -> None:
        length = response.headers.get("Content-Length", "")
        total_size = offset + int(length) if length.isdecimal() else self._max_size
        if self._sha256 and total_size != self._max_size:  # before it overwrites the bytes from another host
            raise TransferError(f"it offers {total_size:,} bytes, so the checksum cannot match", is_transient=False)
        self._version_path.write_text(self._identify_version(response, str(total_size)), "utf-8")
        with self.path.open("ab" if offset else "wb") as file, show_progress(label, total_size, offset) as advance:
            checkpoint_time, checkpoint_size = time.monotonic(), offset
            # Unlike `iter_content`, `read1` returns after any received byte, so a trickle cannot block it.
            while chunk := response.raw.read1(CHUNK_BYTES):
                advance(file.write(chunk))
                if file.tell() > self._max_size:
                    file.truncate(0)
                    raise TransferError(f"it sent more than {self._max_size:,} bytes", is_transient=False)
                if file.tell() >= checkpoint_size + MIN_BYTES_PER_TIMEOUT:
                    checkpoint_time, checkpoint_size = time.monotonic(), file.tell()
                elif time.monotonic() > checkpoint_time + TIMEOUT_SECONDS:
                    raise TransferError(STALLED, is_transient=True)

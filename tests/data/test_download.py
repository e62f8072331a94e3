import hashlib
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from diffplan import DiffplanError
from diffplan.data import download, http_transfer
from diffplan.data.catalog import CATALOG
from diffplan.data.download import fetch_dataset, get_download_size

NAME, FILENAME = "hopper-medium-replay-v2", "hopper_medium_replay-v2.hdf5"
CONTENT = np.random.default_rng(0).bytes(1_000_000)
ENTRY = replace(CATALOG[NAME], size=len(CONTENT), sha256=hashlib.sha256(CONTENT).hexdigest())
PART_SIZE = 300_000


class RequestHandler(BaseHTTPRequestHandler):
    """Serve `server.files` at /BEHAVIOR/FILENAME, and record each request's behavior and offset."""

    def do_GET(self):
        _, behavior, filename = self.path.split("/")
        offset = int(match[1]) if (match := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))) else 0
        self.server.requests.append((behavior, offset))
        is_unavailable = behavior == "unavailable" or (behavior == "flaky" and len(self.server.requests) == 1)
        if behavior == "forbidden" or is_unavailable or filename not in self.server.files:
            self.send_error(503 if is_unavailable else 403)
            return
        content = self.server.files[filename]
        content = {"html": b"<html>Sign in</html>", "corrupt": content[::-1]}.get(behavior, content)
        offset = 0 if behavior == "no-ranges" else offset
        if offset >= len(content):
            self.send_error(416)
            return
        time.sleep(1.5 if behavior in ("slow", "silent") else 0)
        with suppress(ConnectionError):
            self.send_response(206 if offset else 200)
            if behavior != "endless":
                self.send_header("Content-Length", str(len(content) - offset))
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.end_headers()
            self.send_body(behavior, content, offset)

    def send_body(self, behavior, content, offset):
        stops = {"interrupting": offset + PART_SIZE, "truncated": 1000, "stalling": PART_SIZE, "trickling": PART_SIZE}
        self.wfile.write(content[offset : stops.get(behavior)])
        if behavior == "stalling":
            time.sleep(1.5)
        for index in range(PART_SIZE, PART_SIZE + 200) if behavior == "trickling" else ():
            time.sleep(0.05)
            self.wfile.write(content[index : index + 1])
        while behavior == "endless":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Return a function that makes loopback URLs with the given behaviors the only download hosts."""
    monkeypatch.setitem(CATALOG, NAME, ENTRY)
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HOME", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.requests, server.files = [], {FILENAME: CONTENT}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def set_hosts(*behaviors, files=()):
            urls = (f"http://user:secret@127.0.0.1:{server.server_port}/{behavior}" for behavior in behaviors)
            monkeypatch.setenv("DIFFPLAN_DATA_URL", " ".join(urls))
            server.files.update(files)
            server.requests.clear()
            return server.requests

        yield set_hosts
        server.shutdown()


def list_cache():
    return [path.name for path in Path(os.environ["DIFFPLAN_DATA_DIR"]).iterdir() if path.suffix != ".lock"]


def test_catalog_equals_published_checksums(d4rl):
    expected = [line.split("\t") for line in (d4rl / "checksums.tsv").read_text().splitlines()[1:]]
    assert [[entry.filename, str(entry.size), entry.sha256] for entry in CATALOG.values() if entry.sha256] == expected


def test_catalog_uses_publisher_over_https_without_checksum():
    urls = {url for entry in CATALOG.values() if not entry.sha256 for url in entry.base_urls}
    assert all(url.startswith("https://rail.eecs.berkeley.edu/") for url in urls)


@pytest.mark.parametrize(
    ("behavior", "cause", "attempt_count"),
    [
        ("forbidden", "403", 1),
        ("unavailable", "503", 3),
        ("truncated", "interrupted", 3),
        ("html", "checksum", 1),
        ("corrupt", "checksum", 1),
        ("endless", "more than 1,000,000 bytes", 1),
    ],
)
def test_fetch_never_keeps_failed_transfer(cli, serve, behavior, cause, attempt_count):
    requests = serve(behavior)
    message = cli.expect_error("data", "fetch", NAME)
    assert cause in message
    assert f"the file at {Path(os.environ['DIFFPLAN_DATA_DIR'], FILENAME)}" in message
    assert "secret" not in message
    assert (FILENAME in list_cache(), len(requests)) == (False, attempt_count)

    requests = serve(behavior, "good")
    assert fetch_dataset(NAME).read_bytes() == fetch_dataset(NAME).read_bytes() == CONTENT
    assert ([behavior for behavior, _ in requests], list_cache()) == ([behavior, "good"], [FILENAME])


def test_fetch_retries_transient_error(serve):
    requests = serve("flaky")
    assert (fetch_dataset(NAME).read_bytes(), len(requests)) == (CONTENT, 2)


def test_fetch_resumes_after_each_interruption(serve):
    requests = serve("interrupting")
    assert fetch_dataset(NAME).read_bytes() == CONTENT
    assert [offset for _, offset in requests] == [0, PART_SIZE, 2 * PART_SIZE, 3 * PART_SIZE]


@pytest.mark.parametrize("mirror", ["good", "no-ranges"])
def test_fetch_resumes_previous_call(serve, mirror):
    serve("truncated")
    with pytest.raises(DiffplanError, match="Repeat the command to resume"):
        fetch_dataset(NAME)
    requests = serve(mirror)
    assert (fetch_dataset(NAME).read_bytes(), requests) == (CONTENT, [(mirror, 1000)])


@pytest.mark.parametrize("partial_content", [b"x" * 1000, CONTENT + b"x"], ids=["corrupt", "too long"])
def test_fetch_restarts_if_partial_file_is_invalid(serve, partial_content):
    serve("truncated")
    with pytest.raises(DiffplanError):
        fetch_dataset(NAME)
    Path(os.environ["DIFFPLAN_DATA_DIR"], f".{FILENAME}.download").write_bytes(partial_content)
    serve("good")
    assert fetch_dataset(NAME).read_bytes() == CONTENT


@pytest.mark.parametrize(("behavior", "min_offset"), [("silent", 0), ("stalling", PART_SIZE), ("trickling", PART_SIZE)])
def test_fetch_leaves_stalled_host_for_mirror(serve, monkeypatch, behavior, min_offset):
    monkeypatch.setattr(http_transfer, "TIMEOUT_SECONDS", 0.7)
    requests = serve(behavior, "good")
    assert fetch_dataset(NAME).read_bytes() == CONTENT
    assert [behavior for behavior, _ in requests] == [behavior, "good"]
    assert min_offset <= requests[1][1] < min_offset + 200


def test_fetch_replaces_corrupt_copy(serve):
    serve("good")
    fetch_dataset(NAME).write_bytes(CONTENT[::-1])
    assert fetch_dataset(NAME).read_bytes() == CONTENT


def test_fetch_reuses_d4rl_cache_without_changing_it(serve):
    requests, copy = serve("good"), Path(os.environ["D4RL_DATASET_DIR"], FILENAME)
    copy.parent.mkdir()
    copy.write_bytes(CONTENT)
    assert (fetch_dataset(NAME), requests) == (copy, [])
    copy.write_bytes(b"truncated")
    assert (fetch_dataset(NAME).read_bytes(), copy.read_bytes()) == (CONTENT, b"truncated")


def test_concurrent_processes_share_one_download(serve):
    requests = serve("slow")
    code = f"from diffplan.data.download import *; CATALOG[{NAME!r}] = {ENTRY!r}; fetch_dataset({NAME!r})"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert (fetch_dataset(NAME).read_bytes(), requests) == (CONTENT, [("slow", 0)])


def test_download_size_is_zero_once_cached(serve):
    requests = serve("good")
    assert (get_download_size(NAME), get_download_size("mine.hdf5"), requests) == (len(CONTENT), 0, [])
    fetch_dataset(NAME)
    assert get_download_size(NAME) == 0


@pytest.mark.parametrize(
    ("name", "filename", "sample", "task"),
    [
        ("maze2d-large-v1", "maze2d-large-sparse-v1.hdf5", "maze2d/official-large-sparse-v1.hdf5", "maze2d-large"),
        (
            "antmaze-umaze-v2",
            "Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse_fixed.hdf5",
            "antmaze/umaze-v0-sample.hdf5",
            "antmaze-umaze",
        ),
    ],
)
def test_d4rl_maze_name_loads_from_cache_or_download(cli, d4rl, serve, name, filename, sample, task):
    content, copy = (d4rl / sample).read_bytes(), Path(os.environ["D4RL_DATASET_DIR"], filename)
    requests = serve("html", "interrupting", files={filename: content})
    copy.parent.mkdir()
    copy.write_bytes(content)
    info = cli.run_json("data", "info", name)
    assert (info["task"], info["origin"], info["faults"], requests) == (task, "original", [], [])
    assert any("No published checksum" in note for note in info["notes"])
    copy.write_bytes(content[:-1000])
    assert cli.run_json("data", "info", name) == info
    assert (fetch_dataset(name).read_bytes(), list_cache()) == (content, [filename])


def test_ogbench_name_loads_from_cache_or_download(cli, serve):
    name, copy = "pointmaze-giant-stitch-v0", Path(".ogbench/data/pointmaze-giant-stitch-v0.npz")
    cli("data", "regenerate", "pointmaze-giant-stitch", "--steps", 20 * 201, "--out", "generated.npz")
    with np.load("generated.npz") as arrays:
        copy.parent.mkdir(parents=True)
        observations = arrays["observations"]
        official = {"observations": observations, "actions": arrays["actions"], "terminals": arrays["timeouts"]}
        np.savez_compressed(copy, **official, qpos=observations, qvel=np.zeros_like(observations))
    requests = serve("good", files={copy.name: copy.read_bytes()})
    info = cli.run_json("data", "info", name)
    assert (info["task"], info["episodes"], info["timeouts"], info["time_limit"]) == ("pointmaze-giant", 20, 20, 1000)
    assert (info["faults"], info["score"], requests, get_download_size(name)) == ([], None, [], 0)
    copy.unlink()
    assert get_download_size(name) > 0
    assert (cli.run_json("data", "info", name), requests) == (info, [("good", 0)])


def test_fetch_restarts_if_file_without_checksum_changes(d4rl, serve):
    filename = CATALOG["maze2d-umaze-v1"].filename
    old, new = ((d4rl / f"maze2d/official-{maze}-sparse-v1.hdf5").read_bytes() for maze in ("large", "umaze"))
    serve("truncated", files={filename: old})
    with pytest.raises(DiffplanError, match="interrupted"):
        fetch_dataset("maze2d-umaze-v1")
    requests = serve("good", files={filename: new})
    assert (fetch_dataset("maze2d-umaze-v1").read_bytes(), requests) == (new, [("good", 1000), ("good", 0)])

"""Every writer replaces its file whole, and clears up after processes that were killed."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.cli import main
from cubepy.runtime import cache, drafts
from tests import rigs

PAUSED_WRITER = """
import os, pathlib, sys
from cubepy.runtime import drafts
os.fsync = lambda _: (print(flush=True), input())
drafts.replace(pathlib.Path(sys.argv[1]), [b"theirs"])
"""


def paused_writer(path):
    child = subprocess.Popen([sys.executable, "-c", PAUSED_WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


def hidden(folder):
    return [name for name in os.listdir(folder) if name.endswith(".partial")]


def test_a_live_draft_stays_and_a_killed_one_goes(tmp_path):
    live, doomed = paused_writer(tmp_path / "a"), paused_writer(tmp_path / "never saved again")
    drafts.replace(tmp_path / "a", [b"ours"])
    assert len(hidden(tmp_path)) == 2
    doomed.kill()
    doomed.communicate()
    (tmp_path / ".notes.partial").write_text("a user's")
    drafts.replace(tmp_path / "a", [b"ours"])
    assert len(hidden(tmp_path)) == 2
    live.communicate(b"\n")
    assert (live.returncode, hidden(tmp_path), (tmp_path / "a").read_bytes()) == (0, [".notes.partial"], b"theirs")


WRITERS = {
    "record": lambda path: nn.Linear(1, 1).save(path),
    "checkpoint": lambda path: nn.save_checkpoint(path, epoch=1),
    "bundle": lambda path: cb.deploy.export(lambda x: x + 1, np.ones(2), path),
    "tuning": cb.save_tuning,
    "cache": lambda path: cache.write(path, b""),
    "cache clear": lambda path: main(["cache", "clear"]),
    "player": lambda path: main(["player", "web", str(path.parent)]),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_clears_up(cpu, tmp_path, monkeypatch, writer):
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path if "cache" in writer else tmp_path / "cache"))
    (tmp_path / f".{1:08x}.{2:016x}.partial").write_bytes(b"half")
    WRITERS[writer](tmp_path / "file")
    assert not hidden(tmp_path)


def test_writers_of_one_file_do_not_break_each_other(tmp_path):
    def save(number):
        for _ in range(100):
            drafts.replace(tmp_path / "a", [bytes([number]) * 1000], is_cache=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(4)))
    data = (tmp_path / "a").read_bytes()
    assert (data, hidden(tmp_path)) == (data[:1] * 1000, [])


@rigs.windows_lacks("way to delete an open file")
def test_a_draft_that_is_swept_by_mistake_is_written_again(tmp_path, monkeypatch):
    thefts = [lambda: (tmp_path / hidden(tmp_path)[0]).unlink()]
    monkeypatch.setattr(os, "fsync", lambda _: thefts and thefts.pop()())
    drafts.replace(tmp_path / "a", [b"whole"])
    assert ((tmp_path / "a").read_bytes(), thefts) == (b"whole", [])


def test_without_locks_only_old_drafts_go(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    old, new = (tmp_path / f".{k:08x}.{k:016x}.partial" for k in (1, 2))
    old.touch(), new.touch(), os.utime(old, (0, 0))
    drafts.replace(tmp_path / "a", [b""])
    assert hidden(tmp_path) == [new.name]


def test_a_large_folder_is_not_listed_at_every_save(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or ["name"] * 9999)
    for _ in range(30):
        drafts.replace(tmp_path / "a", [b""], is_cache=True)
    assert len(listings) == 3

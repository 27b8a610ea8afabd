import os
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
from helpers import blobs

import medppl
from medppl.storage import drafts

RELEASED = Path(__file__).parent / "saved" / "v2" / "BayesianSVC-linear.medppl"
WRITER = """
import pathlib, sys
from medppl.storage.drafts import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(b"training rows")
    file.flush()
    print("writing", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def clf(rng):
    return medppl.BayesianSVC().fit(*blobs(rng, 20, 2))


@pytest.fixture
def writer(tmp_path):
    """Another process, in the middle of writing the file "theirs"."""
    command = [sys.executable, "-c", WRITER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"writing"
        yield process


def names(folder):
    return {path.name for path in folder.iterdir()}


def old_name():
    return f".{uuid.uuid4().hex}.tmp"


def test_the_next_save_clears_the_draft_of_a_killed_one(clf, writer, tmp_path):
    writer.kill()
    writer.wait()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"training rows"]
    clf.save(tmp_path / "ours")
    assert names(tmp_path) == {"ours"}


def test_a_live_save_is_left_to_finish(clf, writer, tmp_path):
    clf.save(tmp_path / "ours")
    writer.communicate(b"\n")
    assert writer.returncode == 0
    assert (tmp_path / "theirs").read_bytes() == b"training rows"
    with drafts.replacing(tmp_path / "theirs") as file:  # as on another thread
        clf.save(tmp_path / "ours")
        file.write(b"whole")
    assert (tmp_path / "theirs").read_bytes() == b"whole"
    assert names(tmp_path) == {"ours", "theirs"}


def test_a_draft_of_the_last_release_is_cleared_and_other_files_are_not(clf, tmp_path):
    start = RELEASED.read_bytes()[:5000]
    others = {old_name(): b"PK\x03\x04 another program's", ".notes.tmp": start, "model": start}
    for name, content in (others | {old_name(): start}).items():
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (0, 0))
    link = tmp_path / old_name()
    link.symlink_to("model")
    clf.save(tmp_path / "ours")
    assert names(tmp_path) == {*others, link.name, "ours"}


def test_a_draft_that_the_last_release_is_still_writing_stays(clf, tmp_path):
    draft = tmp_path / old_name()
    draft.write_bytes(RELEASED.read_bytes()[:5000])
    saving = threading.Thread(target=clf.save, args=[tmp_path / "ours"])
    saving.start()
    with open(draft, "ab", buffering=0) as file:
        while saving.is_alive():
            file.write(b"more rows")
            time.sleep(0.05)
    assert names(tmp_path) == {draft.name, "ours"}

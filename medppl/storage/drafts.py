"""Replacing a file in one step, and clearing what a killed writer left behind.

A draft holds training rows, so it must not outlive its writer. The writer keeps a lock on it,
which the system frees however the process ends. A draft that nobody has locked is abandoned.
"""

import os
import re
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_DRAFT = re.compile(r"\.medppl-[0-9a-f]{32}\.tmp")
# Other programs may use the name that 0.3.0 gave a draft, so it is known by how it starts too.
_OLD_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")
_OLD_START = re.compile(rb'PK\x03\x04.{26}manifest\.json\{"format": "medppl"', re.DOTALL)
QUIET_SECONDS = 2.0  # 0.3.0 took no lock, so a draft of its is live if it changes within this time


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A draft that takes the target's place once it is whole, so that a failure loses nothing."""
    old = target.stat() if target.exists() else None
    _clear_abandoned(target)
    # The file holds training rows, so it is never open to more people than the old one was.
    draft, file = _locked_draft(target.parent, 0o600 if old else 0o666)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if old:
                _copy_permissions(old, draft)
            if sys.platform == "win32":
                file.close()  # Windows renames no file that is open
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _locked_draft(folder: Path, mode: int) -> tuple[Path, BinaryIO]:
    while True:
        draft = folder / f".medppl-{uuid.uuid4().hex}.tmp"
        file = open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
        if sys.platform != "win32":
            with suppress(OSError):  # a file system without locks grants none to a clearer either
                fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():  # another save may have cleared it in the instant before the lock
            return draft, file
        file.close()


def _clear_abandoned(target: Path) -> None:
    """Delete the user's abandoned drafts beside the target. One that resists stops no save."""
    for path in target.parent.glob(".*.tmp"):
        is_old = bool(_OLD_DRAFT.fullmatch(path.name))
        if path == target or not (is_old or _DRAFT.fullmatch(path.name)):
            continue
        with suppress(OSError):
            if _is_own_file(path) and (not is_old or _is_abandoned_old_draft(path)):
                _delete_unless_locked(path)


def _is_own_file(path: Path) -> bool:
    status = path.lstat()
    is_own = sys.platform == "win32" or status.st_uid == os.geteuid()
    return is_own and stat.S_ISREG(status.st_mode)


def _is_abandoned_old_draft(path: Path) -> bool:
    with open(path, "rb") as file:
        if not _OLD_START.match(file.read(100)):
            return False
    changed = path.stat().st_mtime
    wait = changed + QUIET_SECONDS - time.time()
    time.sleep(min(max(wait, 0), QUIET_SECONDS))
    return path.stat().st_mtime == changed


def _delete_unless_locked(path: Path) -> None:
    """Raises OSError if the file's writer is alive."""
    if sys.platform == "win32":
        path.unlink()  # Windows deletes no file that is open
        return
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()


def _copy_permissions(old: os.stat_result, draft: Path) -> None:
    mode = stat.S_IMODE(old.st_mode)
    if draft.stat().st_gid != old.st_gid:
        try:
            os.chown(draft, -1, old.st_gid)
        except PermissionError:  # so the old group's rights must not pass to ours
            mode &= ~stat.S_IRWXG
    draft.chmod(mode)

"""Keeps a program from changing the files that exist, whichever library writes them, and removes the ones that it made.

A write to an existing file goes to a private copy, which the program reads from then on. Deleting one is ignored,
except that it can be created again. New files are real, so that listing a folder needs no help.
"""

import contextlib
import ctypes
import errno
import os
import platform
import re
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from .seccomp import Call, system_call

_HERE = -100  # AT_FDCWD
_NO_FOLLOW, _NO_REPLACE = 0x100, 1  # AT_SYMLINK_NOFOLLOW and RENAME_NOREPLACE
_STAT_BYTES = 144 if platform.machine() == "x86_64" else 128
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class ProtectedFiles:
    """Each handler returns a call's result, or None if the kernel may carry it out."""

    def __init__(self, private: Path, unprotected: Sequence[str]) -> None:
        self._private = private
        self._unprotected = tuple(
            os.path.join(os.path.realpath(path), "") for path in (str(private), "/proc", "/sys", *unprotected)
        )
        self._made: set[str] = set()
        self._copies: dict[str, str] = {}
        self._deleted: set[str] = set()

    def serve(self, call: Call) -> None:
        try:
            call.answer(self._handle(call))
        except OSError as error:
            call.answer(0, error.errno or errno.EIO)

    def remove_new_files(self) -> None:
        for path in sorted(self._made, reverse=True):
            with contextlib.suppress(OSError):  # it is gone, or another program has put a file into it
                os.rmdir(path) if _is_folder(path) else os.unlink(path)

    def _handle(self, call: Call) -> int | None:
        name, a = call.name, list(call.arguments)
        if "stat" in name and not self._copies:
            return None
        if name == "symlinkat":
            a = a[1:]
        elif name == "symlink":
            a = [_HERE, a[1]]
        elif name in ("rename", "link"):
            a = [_HERE, a[0], _HERE, a[1], 0]
        elif name == "creat":
            a = [_HERE, a[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC]
        elif name in ("open", "truncate", "stat", "lstat", "unlink", "rmdir", "mkdir", "chmod"):
            a = [_HERE, *a]

        def path(index: int = 0, follow: bool = False) -> str:
            return self._resolved(call, a[index], a[index + 1], follow)

        if name in ("open", "creat", "openat"):
            return (
                self._open(call, path(follow=not a[2] & os.O_NOFOLLOW), a[2])
                if a[2] & _WRITES or self._copies
                else None
            )
        if "stat" in name:
            flags = {"stat": 0, "lstat": _NO_FOLLOW, "newfstatat": a[3], "statx": a[2]}[name]
            return self._stat(call, path(follow=not flags & _NO_FOLLOW))
        if name == "truncate":
            return self._truncate(path(follow=True), a[2])
        if name.startswith("rename"):
            return self._rename(path(), path(2), a[4] if name == "renameat2" else 0)
        if name.startswith("link"):
            return self._link(path(follow=True), path(2))
        if name.startswith(("mkdir", "symlink")):
            return self._create(path())
        if name.startswith(("unlink", "rmdir")):
            return self._delete(path())
        return 0 if self._is_protected(path(follow=True)) else None  # its mode or its dates

    def _resolved(self, call: Call, folder: int, address: int, follow: bool) -> str:
        """An empty string for what is not an ordinary name, such as /dev/stdout."""
        name = call.text_at(address) if address else ""
        if not name or (name.startswith("/dev/") and not name.startswith("/dev/shm/")):
            return ""
        name = re.sub(r"^/proc/(thread-)?self/", f"/proc/{call.thread}/", name)
        folder = ctypes.c_int(folder).value
        base = f"/proc/{call.thread}/{'cwd' if folder == _HERE else f'fd/{folder}'}"
        whole = os.path.join(base, name.rstrip("/") or "/")
        if follow:
            return os.path.realpath(whole)
        return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(whole)), os.path.basename(whole)))

    def _is_exempt(self, path: str) -> bool:
        return not path or f"{path}/".startswith(self._unprotected) or "/__pycache__/" in f"{path}/"

    def _is_protected(self, path: str) -> bool:
        return not self._is_exempt(path) and path not in self._made and os.path.lexists(path)

    def _note_made(self, path: str) -> None:
        if not self._is_exempt(path):
            self._made.add(path)

    def _copy_of(self, path: str, keep_contents: bool) -> str:
        if path not in self._copies:
            copy = str(self._private / f"copy{len(self._copies)}")
            shutil.copyfile(path if keep_contents else os.devnull, copy)
            self._copies[path] = copy
        return self._copies[path]

    def _open(self, call: Call, path: str, flags: int) -> int | None:
        if not self._is_protected(path):
            if flags & os.O_CREAT:
                self._note_made(path)
            return None
        if not stat.S_ISREG(os.lstat(path).st_mode) or not (flags & _WRITES or path in self._copies):
            return None
        if flags & os.O_CREAT and path in self._deleted:
            self._deleted.remove(path)
            flags = flags & ~os.O_EXCL | os.O_TRUNC
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise _error(errno.EEXIST)
        descriptor = os.open(self._copy_of(path, keep_contents=not flags & os.O_TRUNC), flags)
        try:
            return call.lend(descriptor, flags)
        finally:
            os.close(descriptor)

    def _stat(self, call: Call, path: str) -> int | None:
        """SQLite, for one, checks that a name and an open file are the same."""
        if path not in self._copies:
            return None
        name, target = {"stat": (0, 1), "lstat": (0, 1), "newfstatat": (1, 2), "statx": (1, 4)}[call.name]
        arguments: list[object] = list(call.arguments)
        result = ctypes.create_string_buffer(256 if call.name == "statx" else _STAT_BYTES)
        arguments[name], arguments[target] = os.fsencode(self._copies[path]), result
        system_call(call.number, *arguments)
        call.write(call.arguments[target], result.raw)
        return 0

    def _truncate(self, path: str, length: int) -> int | None:
        if not self._is_protected(path):
            return None
        os.truncate(self._copy_of(path, keep_contents=True), length)
        return 0

    def _create(self, path: str) -> int | None:
        if path in self._deleted:
            self._deleted.remove(path)
            return 0
        if not os.path.lexists(path):
            self._note_made(path)
        return None

    def _delete(self, path: str) -> int | None:
        if not self._is_protected(path):
            if not _is_folder(path):  # which may turn out not to be empty
                self._made.discard(path)
            return None
        self._deleted.add(path)
        return 0

    def _copy(self, source: str, target: str) -> None:
        if self._is_protected(target):
            self._deleted.discard(target)
            if not os.path.isfile(source) or not os.path.isfile(target):
                return
            target = self._copy_of(target, keep_contents=False)
        else:
            self._note_made(target)
            if _is_folder(source):
                return os.makedirs(target, exist_ok=True)
            Path(target).unlink(missing_ok=True)
        shutil.copyfile(self._copies.get(source, source), target, follow_symlinks=self._is_protected(target))

    def _link(self, source: str, target: str) -> int | None:
        """A second name for a protected file would be a way to write to it."""
        if os.path.lexists(target) and target not in self._deleted:
            return None
        if not self._is_protected(source) and not self._is_protected(target):
            self._note_made(target)
            return None
        self._copy(source, target)
        return 0

    def _move(self, source: str, target: str) -> None:
        self._copy(source, target)
        if _is_folder(source):
            for name in os.listdir(source):
                self._move(os.path.join(source, name), os.path.join(target, name))
        if self._delete(source) is None:
            os.rmdir(source) if _is_folder(source) else os.unlink(source)

    def _rename(self, source: str, target: str, flags: int) -> int | None:
        if not os.path.lexists(source) or source == target:
            return None
        if not self._is_protected(source) and not self._is_protected(target):
            inside = [path for path in self._made if path.startswith(f"{source}/")] if _is_folder(source) else []
            for path in (source, *inside):
                self._note_made(target + path[len(source) :])
            return None
        if flags & ~_NO_REPLACE or target.startswith(f"{source}/"):
            raise _error(errno.EINVAL)
        if flags and os.path.lexists(target) and target not in self._deleted:
            raise _error(errno.EEXIST)
        self._move(source, target)
        return 0

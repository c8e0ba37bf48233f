"""A program that runs a command with a private view of the files: `sandbox.py FOLDERS_AS_JSON COMMAND...`.

In a new user and mount namespace every mount becomes read-only, and each of the folders gets an overlay whose changes
lie in memory. The kernel drops all that with the last process. This file imports only the standard library, because a
process with threads cannot enter a user namespace. It writes what prevents the view to stderr, and the command's
output to stdout.
"""

import codecs
import contextlib
import ctypes
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# These come from Linux's headers, and are the same on x86-64 and on Arm.
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x1000, 0x4000, 0x40000, 2
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_SCRATCH = "/sys"  # The overlays' memory is mounted here while they are made, since no script writes here.
_MAX_COPY_BYTES = 64 << 20
_MAX_LOOKUP_SECONDS = 1  # That is enough for about 100,000 files.
_libc = ctypes.CDLL(None, use_errno=True)


def _call(what: str, function: str, *args: Any) -> None:
    args = tuple(os.fsencode(arg) if isinstance(arg, str | Path) else arg for arg in args)
    if getattr(_libc, function)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)) < 0:
        raise OSError(f"the kernel refuses {what} ({os.strerror(ctypes.get_errno())})")


def _mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call(f"to mount {kind or source} on {target}", "mount", source, target, kind, flags, options)


def _change_mounts(path: str, flags: int, add: int = 0, remove: int = 0) -> None:
    attributes = (ctypes.c_uint64 * 4)(add, remove, _MS_PRIVATE, 0)
    _call("mount_setattr, a call of Linux 5.12", "syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, path, flags, attributes, 32)


def _overlay(source: Path, target: Path, mount_holders: set[Path]) -> None:
    """Shows a writable view of `source` at `target`. `mount_holders` are the folders that have a mount below them."""
    upper = Path(tempfile.mkdtemp(dir=_SCRATCH))
    upper.chmod(source.stat().st_mode | 0o700)
    if source.resolve() not in mount_holders:
        lower = os.open(source, os.O_PATH)  # A name in the options would need escapes.
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={tempfile.mkdtemp(dir=_SCRATCH)},userxattr"
        _mount("overlay", target, "overlay", 0, options)
        return os.close(lower)
    # The kernel refuses an overlay on a folder that holds mounts, so that folder is rebuilt from its entries.
    for entry in source.iterdir():
        copy = upper / entry.name
        with contextlib.suppress(OSError):
            if entry.is_symlink() or (entry.is_file() and entry.stat().st_size <= _MAX_COPY_BYTES):
                shutil.copy2(entry, copy, follow_symlinks=False)
                continue
            if entry.is_dir():
                copy.mkdir()
                _overlay(entry, copy, mount_holders)
                continue
        with contextlib.suppress(OSError):  # What can have neither a copy nor an overlay stays read-only.
            copy.touch()
            _mount(entry, copy, flags=_MS_BIND | _MS_REC)
    _mount(upper, target, flags=_MS_BIND | _MS_REC)


def _make_view(folders: list[Path]) -> None:
    _change_mounts("/", _AT_RECURSIVE, add=_MOUNT_ATTR_RDONLY)
    _change_mounts("/proc", 0, remove=_MOUNT_ATTR_RDONLY)  # It holds no files, and processes set their names there.
    escaped_points = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    points = [os.fsdecode(codecs.escape_decode(point)[0]) for point in escaped_points]
    mount_holders = {folder for point in points for folder in Path(point).parents}
    resolved = {folder.resolve() for folder in folders}
    if Path("/") in resolved:  # A mount on the root would have no effect.
        resolved |= {path.resolve() for path in Path("/").iterdir() if path.name not in ("proc", "sys", "dev")}
    originals = {folder: os.open(folder, os.O_PATH) for folder in sorted(resolved - {Path("/")}) if folder.is_dir()}
    _mount("tmpfs", _SCRATCH, "tmpfs")
    for folder, original in originals.items():
        try:  # Within one overlay a rename works, so a folder gets its own only if it cannot be written to yet.
            os.utime(folder, ns=(folder.stat().st_atime_ns, folder.stat().st_mtime_ns))
        except OSError:
            _overlay(Path(f"/proc/self/fd/{original}"), folder, mount_holders)
    _call(f"to unmount {_SCRATCH}", "umount2", _SCRATCH, _MNT_DETACH)
    os.chdir(os.getcwd())  # Until now the process has stayed in the folder below the overlay.


def _look_up_files(folders: list[Path]) -> None:
    """An overlay's first lookup of a file takes about 10 microseconds, which must not count as part of a step."""
    deadline = time.monotonic() + _MAX_LOOKUP_SECONDS
    for parent, subfolders, names in itertools.chain.from_iterable(map(os.walk, folders)):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name != "site-packages"]
        for name in names:
            if time.monotonic() > deadline:
                return
            os.access(os.path.join(parent, name), os.R_OK, follow_symlinks=False)


def _map_users(child: int) -> None:
    """Each user keeps their number. root maps all of them, and so can still use the files of others."""
    Path(f"/proc/{child}/setgroups").write_text("deny")
    for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        lines = [f"{own_id} {own_id} 1"] if os.geteuid() else [f"{low} {low} {count}" for low, _, count in ranges]
        Path(f"/proc/{child}", name).write_text("\n".join(lines))


def _end_descendants() -> None:
    """This process inherits the children of each one that dies, so it repeats until it has none."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for path in Path("/proc").glob("[0-9]*/stat"):
                with contextlib.suppress(OSError):
                    if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(path.parent.name), signal.SIGKILL)
            os.wait()


def main(folders: list[Path], command: list[str]) -> int:
    """Returns the command's status as a shell gives it. SIGTERM, or the death of the parent, ends every process."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _call("prctl", "prctl", _PR_SET_PDEATHSIG, signal.SIGTERM)
    _call("prctl", "prctl", _PR_SET_CHILD_SUBREAPER, 1)
    if not (child := os.fork()):
        _call("a user namespace", "unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        signal.raise_signal(signal.SIGSTOP)  # The parent maps the users meanwhile.
        _make_view(folders)
        _look_up_files(folders)
        os.dup2(1, 2)
        os.execv(command[0], command)
    try:
        if os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            _map_users(child)
            os.kill(child, signal.SIGCONT)
            while (ended := os.wait())[0] != child:
                pass
            status = ended[1]
        return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()


if __name__ == "__main__":
    try:
        sys.exit(main(list(map(Path, json.loads(sys.argv[1]))), sys.argv[2:]))
    except OSError as error:
        sys.exit(str(error))

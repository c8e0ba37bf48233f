"""Starts a program whose system calls on file names wait for this process's answer; see seccomp_unotify(2)."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import errno
import fcntl
import os
import platform
import signal
import struct
from collections.abc import Iterator, Mapping, Sequence

# The number of each call on x86-64 and on aarch64.
_NUMBERS = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "stat": (4, None),
    "lstat": (6, None),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "unlink": (87, None),
    "rmdir": (84, None),
    "unlinkat": (263, 35),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmodat": (268, 53),
    "utimensat": (280, 88),
}
_ABSENT = (425, 437, 452)  # io_uring_setup, openat2 and fchmodat2, for which every caller has an older way
# The column above, the kernel's name for the architecture, and the number of seccomp itself.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_libc = ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: object) -> int:
    given = [ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments)]
    if (result := int(_libc.syscall(*given))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _names() -> dict[int, str]:
    if platform.machine() not in _MACHINES:
        raise OSError(errno.ENOSYS, f"{platform.machine()} is not supported")
    column = _MACHINES[platform.machine()][0]
    return {number: name for name, numbers in _NUMBERS.items() if (number := numbers[column]) is not None}


def _install_filter() -> int:
    """For this thread, and all that it starts."""
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    allow, notify, absent = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
    actions = dict.fromkeys(_names(), notify) | dict.fromkeys(_ABSENT, absent)
    _, architecture, seccomp = _MACHINES[platform.machine()]
    steps = [(load, 0, 0, 4), (jump_if_equal, 1, 0, architecture), (answer, 0, 0, absent), (load, 0, 0, 0)]
    for number, action in actions.items():
        steps += [(jump_if_equal, 0, 1, number), (answer, 0, 0, action)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_filter, new_listener, keep_speculation = 38, 1, 8, 4
    _libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return system_call(seccomp, set_filter, new_listener | keep_speculation, program)


def spawn(command: Sequence[str], environment: Mapping[str, str], streams: Sequence[int]) -> tuple[int, int]:
    """Returns the process, which leads a session of its own, and the descriptor on which its calls arrive.

    Once that is closed, such calls fail. So a program that outlives this process can write no file.
    """

    def start() -> tuple[int, int]:
        try:
            listener = _install_filter()
        except OSError as error:
            raise OSError(f"protecting your files needs Linux 5.9 or later, with seccomp: {error}") from error
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        defaults = [signal.SIGPIPE, signal.SIGXFSZ]
        pid = os.posix_spawn(
            command[0], list(command), environment, file_actions=actions, setsid=True, setsigdef=defaults
        )
        return pid, listener

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(start).result()


@dataclasses.dataclass
class Call:
    listener: int
    key: int
    thread: int
    number: int
    arguments: Sequence[int]

    @property
    def name(self) -> str:
        return _NAMES[self.number]

    @contextlib.contextmanager
    def _memory(self, mode: int) -> Iterator[int]:
        descriptor = os.open(f"/proc/{self.thread}/mem", mode)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def text_at(self, address: int) -> str:
        with self._memory(os.O_RDONLY) as memory:
            return os.fsdecode(os.pread(memory, 4096, address).partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> None:
        with self._memory(os.O_WRONLY) as memory:
            os.pwrite(memory, data, address)

    def lend(self, descriptor: int, flags: int) -> int:
        """Returns the number under which the caller has this file open."""
        request = struct.pack("QIIII", self.key, 0, descriptor, 0, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(request)))

    def answer(self, result: int | None, error: int = 0) -> None:
        """With None, the kernel carries the call out."""
        with contextlib.suppress(FileNotFoundError):  # the caller has been interrupted
            fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self.key, result or 0, -error, result is None))


def receive(listener: int) -> Call | None:
    buffer = bytearray(80)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except (FileNotFoundError, InterruptedError):
        return None
    key, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6q", buffer)
    return Call(listener, key, thread, number, arguments)


_NAMES = _names() if platform.machine() in _MACHINES else {}

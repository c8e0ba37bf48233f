"""The private view of the files that `compare` gives a script."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys

import pytest

from torch_mkldnn_ext._diagnostics.compare import sandbox


def sandboxed(folders, code, *args):
    program = [sys.executable, "-IS", sandbox.__file__, json.dumps(list(map(str, folders)))]
    return [*program, sys.executable, "-Sc", code, *map(str, args)]


REFUSAL = subprocess.run(sandboxed(["/tmp"], ""), capture_output=True, text=True).stderr
needs_namespaces = pytest.mark.skipif(REFUSAL.startswith(("the kernel refuses", "[Errno")), reason=REFUSAL)
pytestmark = needs_namespaces


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


# Each passes under plain python too, so the program sees its own changes.
CHANGES = {
    "write": "write('a', 'new'); assert read('a') == 'new' and os.path.getsize('a') == 3",
    "through a link": "write('latest', 'new'); assert read('a') == 'new'",
    "map": "mmap.mmap(os.open('a', os.O_RDWR), 0)[0] = 78; assert read('a') == 'Nld a'",
    "replace": "write('t', 'new'); os.replace('t', 'run/b'); assert read('run/b') == 'new' and not os.path.exists('t')",
    "delete": "os.remove('run/b'); assert not os.listdir('run')",
    "hard link": "os.link('a', 'best'); write('best', 'new'); assert read('a') == 'new'",
    "start afresh": "shutil.rmtree('run'); os.mkdir('run'); write('run/c', 'new'); assert os.listdir('run') == ['c']",
    "move a folder aside": "shutil.move('run', 'old'); os.mkdir('run'); assert read('old/b') == 'old b'",
    "another program": "subprocess.run('echo new > a; cp a t; mv t run/b; rm a', shell=True, check=True)",
    "sqlite": "d = sqlite3.connect('db'); [(d.execute('insert into t values (1)'), d.commit()) for _ in range(2)]; "
    "assert len(sqlite3.connect('db').execute('select * from t').fetchall()) == 2",
}
PRELUDE = """
import mmap, os, pathlib, shutil, sqlite3, subprocess, sys
read, write = lambda name: pathlib.Path(name).read_text(), lambda name, text: pathlib.Path(name).write_text(text)
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a, b: c\\d"  # These characters have a meaning in the options of a mount.
    (folder / "run").mkdir(parents=True)
    (folder / "a").write_text("old a")
    (folder / "run/b").write_text("old b")
    (folder / "latest").symlink_to("a")
    sqlite3.connect(folder / "db").execute("create table t (x)").connection.close()
    return folder


@pytest.mark.parametrize("name", CHANGES)
def test_a_program_sees_its_changes_and_nobody_else_does(name, project):
    before = contents(project)
    subprocess.run(sandboxed([project, project / "run"], PRELUDE + CHANGES[name]), cwd=project, check=True)
    assert contents(project) == before
    subprocess.run([sys.executable, "-Sc", PRELUDE + CHANGES[name]], cwd=project, check=True)
    assert contents(project) != before


@pytest.mark.parametrize("path", ["../a", "../new", "link", "/proc/{pid}/root/{project}/a"])
def test_any_other_folder_refuses_writes(path, project):
    (project / "run/link").symlink_to(project / "a")
    before, code = contents(project), f"open({path.format(pid=os.getpid(), project=project)!r}, 'w')"
    result = subprocess.run(sandboxed([project / "run"], code), cwd=project / "run", capture_output=True, text=True)
    assert result.returncode == 1 and ("Read-only" in result.stdout or "Permission denied" in result.stdout)
    assert contents(project) == before


def test_a_folder_that_holds_a_mount_is_private_too(project):
    code = PRELUDE + "assert read('run/c') == 'mounted'; write('run/c', 'new'); write('a', 'new'); write('d', 'new')"
    outer = 'mount -t tmpfs tmpfs run && printf mounted > run/c && "$@" && cat run/c'
    before, command = contents(project), ["unshare", "-Urm", "sh", "-c", outer, "sh", *sandboxed([project], code)]
    assert subprocess.check_output(command, cwd=project, text=True) == "mounted"
    assert contents(project) == before


def test_compare_points_to_run_where_the_kernel_refuses(project):
    (project / "train.py").write_text("open('a', 'w')")
    outer = 'echo 0 > /proc/sys/user/max_user_namespaces && "$@"'  # This limits the new namespace alone.
    command = ["unshare", "-Ur", "sh", "-c", outer, "sh", sys.executable, "-m", "torch_mkldnn_ext", "compare"]
    result = subprocess.run([*command, "train.py"], cwd=project, capture_output=True, text=True)
    assert result.returncode == 2 and "refuses a user namespace" in result.stderr and "run --compare" in result.stderr
    assert (project / "a").read_text() == "old a"


WAITING = """
import os, socket, sys, time
open("a", "w").close(), open("new", "w").close()
if not os.fork():
    os.setsid()
    line = socket.socket(socket.AF_UNIX)
    line.connect("\\0" + sys.argv[1])
time.sleep(100)
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_kill_leaves_no_file_and_no_process(number, status, project):
    (project / "train.py").write_text(WAITING)
    before, name = contents(project), f"test_sandbox-{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + name)
        listener.listen()
        listener.settimeout(60)
        with (
            subprocess.Popen(
                [sys.executable, "-m", "torch_mkldnn_ext", "compare", "train.py", name], cwd=project
            ) as process,
            listener.accept()[0] as line,
        ):
            process.send_signal(number)
            line.settimeout(60)
            assert line.recv(1) == b""  # The script's child has ended.
    assert process.returncode == status and contents(project) == before


def test_a_refused_write_names_the_option(project, tmp_path):
    """The test's folders get an overlay, as all of /tmp does. So a private mount shows one of them in place of /mnt."""
    outside = tmp_path / "outside"
    outside.mkdir()
    (project / "train.py").write_text("open('/mnt/new', 'w')")
    with_mount = ["unshare", "-Urm", "sh", "-c", 'mount --bind "$0" /mnt && "$@"', outside]

    def errors_of(*options):
        command = [*with_mount, sys.executable, "-m", "torch_mkldnn_ext", "compare", *options, "train.py"]
        result = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert result.returncode == 2 and not contents(outside), result.stderr
        return result.stderr

    refused = errors_of()
    assert "Read-only file system" in refused and "--overlay" in refused
    assert "without calling a model" in errors_of("--overlay=/mnt")

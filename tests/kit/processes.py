"""What the launcher's tests share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from gradparity import Options
from gradparity._launch.contract import Job
from gradparity._launch.devices import resolve_device
from gradparity._mesh import make_layout


def make_job(world_size=2, options=None, monitor=None, **arguments):
    layout = make_layout(world_size, None, None)
    return Job(layout, resolve_device("auto"), options or Options(), arguments, monitor)


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*arguments, cwd, env=None, prefix=()):
    """Runs a new interpreter, and returns its exit code and all its output."""
    done = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return done.returncode, done.stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


def is_gone(pid):
    """A zombie counts: in a container, nobody may reap an orphan."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sign_in(folder, rank):
    """On a rank: records its process, a child of it, and the run's folders."""
    child = subprocess.Popen(["sleep", "600"])
    frame = sys._getframe()
    while "spec" not in frame.f_locals:
        frame = frame.f_back
    lines = [str(os.getpid()), str(child.pid), *frame.f_locals["spec"].folders.paths]
    Path(folder, f"{rank}.draft").write_text("\n".join(lines))
    Path(folder, f"{rank}.draft").rename(Path(folder, f"{rank}.rank"))


def traces(folder):
    """The processes and folders that `sign_in` recorded and that still exist."""
    records = [path.read_text().splitlines() for path in Path(folder).glob("*.rank")]
    assert records, "No rank signed in."
    pids = [int(pid) for record in records for pid in record[:2]]
    paths = [path for record in records for path in record[2:]]
    return [pid for pid in pids if not is_gone(pid)] + list(filter(os.path.exists, paths))

"""The thread in the caller that answers for every file of every run, and how a run submits to it.

It is in the caller since only an ancestor may read a process's memory on many systems, and since
one thread needs no locks to let several ranks share a mirror.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gradparity._errors import CannotCheck
from gradparity._files import audit, seccomp
from gradparity._files.access import Access
from gradparity._files.janitor import Janitor
from gradparity._files.mirror import Mirror
from gradparity._files.places import Places, compiler_cache
from gradparity._files.rules import Rules, Workspace

_LONGEST_REQUEST = 1 << 16
# They would lead MLflow back to an experiment or a registry of the user's.
_MLFLOW_IDS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_PARENT_RUN_ID")

_mirror_root = ""
"""In a process of a run: what to put before a real path to get its private view."""


class _Join(NamedTuple):
    """A new process of a run. The reply says whether the guard can read its system calls."""

    pid: int
    private: Sequence[str]


class _Listen(NamedTuple):
    """Comes with a seccomp listener. Without one, the process will ask through `audit`."""


@dataclass(frozen=True)
class Confinement:
    """What a process needs in order to become part of one run."""

    name: str
    address: str
    root: str
    directory: str
    folder: Path
    """The run's `ctx.folder`."""
    variables: Mapping[str, str | None]

    def enter(self, private: Sequence[str]) -> None:
        """Cannot be undone. `private` are the launcher's own folders."""
        global _mirror_root
        _mirror_root = self.root
        for name, value in self.variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        tempfile.tempdir = None
        listener = None
        if self._ask(_Join(os.getpid(), private)):
            listener = seccomp.install()
        self._ask(_Listen(), listener)
        if listener is None:
            audit.install(self._ask)
        else:
            os.close(listener)
            _restart_calls_after_a_childs_exit()
        os.chdir(self.directory)

    def _ask(self, request: _Join | _Listen | Access, descriptor: int | None = None) -> bool:
        with socket.socket(socket.AF_UNIX) as guard:
            guard.setblocking(True)
            guard.connect(self.address)
            descriptors = [] if descriptor is None else [descriptor]
            socket.send_fds(guard, [pickle.dumps((self.name, request))], descriptors)
            return guard.recv(1) == b"\1"


def private_copy(file: Path) -> Path:
    """In a process of a run, the copy of a file that is in its mirror. Elsewhere, the file."""
    view = Path(_mirror_root + str(real_path(file)))
    if _mirror_root and view.is_file():
        with suppress(PermissionError):
            view.open("ab").close()  # The guard replaces the stand-in with a copy.
        return view
    return file


def real_path(path: Path) -> Path:
    return Path(str(path).removeprefix(_mirror_root))


def _restart_calls_after_a_childs_exit() -> None:
    """A held call is cut short by a handler, and a DataLoader installs one for its workers' exit.

    Few callers of `mkdir` or `unlink` expect that.
    """
    install = signal.signal

    def restarting(number: int, handler: Any) -> Any:
        before = install(number, handler)
        if number == signal.SIGCHLD:
            signal.siginterrupt(number, False)
        return before

    signal.signal = restarting  # type: ignore[assignment]


class Guard:
    def __init__(self, janitor: Janitor, env: Mapping[str, str], writable: Sequence[str]) -> None:
        self._env = env
        self._environment = {**os.environ, **env}
        self._directory = os.getcwd()
        self._rules = Rules(Places.find(self._environment, writable), janitor.remove_later)
        self._folder = janitor.new_folder()
        # A socket's path has about 100 bytes, and DataLoader workers put theirs in TMPDIR.
        self._short = janitor.new_folder("/tmp" if os.access("/tmp", os.W_OK) else None)
        self._workspaces: dict[str, Workspace] = {}
        self._listeners: dict[int, Workspace] = {}
        self._poll = select.poll()
        self._problem: Exception | None = None

    def new_run(self, name: str) -> Confinement:
        """An earlier run of that name must have ended. This one has its paths, and no file."""
        folder = self._folder / name
        temporary = self._folder / f"{name}-tmp"
        root = self._folder / f"{name}-root"
        if name in self._workspaces:
            earlier = Path(tempfile.mkdtemp(dir=self._folder))
            for path in filter(os.path.lexists, (folder, temporary, root)):
                path.rename(earlier / path.name)
        else:
            (self._short / name).symlink_to(temporary)
        folder.mkdir()
        temporary.mkdir()
        mirror = Mirror(str(root), self._directory, self._rules.places.allowed)
        self._workspaces[name] = Workspace(mirror, [str(folder), str(temporary), str(root)])
        variables: dict[str, str | None] = {
            "PWD": mirror.directory,
            "TMPDIR": str(self._short / name),
            "TORCHINDUCTOR_CACHE_DIR": compiler_cache(self._environment),
            **_without_trackers(temporary),
            **self._env,
        }
        return Confinement(
            name=name,
            address=str(self._short / "guard"),
            root=mirror.root,
            directory=mirror.directory,
            folder=folder,
            variables=variables,
        )

    def raise_if_refused(self) -> None:
        """The program may have swallowed the error that it got."""
        __tracebackhide__ = True
        if self._problem is not None:
            raise self._problem from None

    def with_real_paths(self, text: str) -> str:
        for workspace in self._workspaces.values():
            text = text.replace(workspace.mirror.root, "")
        return text

    @contextmanager
    def serving(self) -> Iterator[None]:
        stopped, stop = socket.socketpair()
        with socket.socket(socket.AF_UNIX) as server, stopped, stop:
            server.bind(str(self._short / "guard"))
            server.listen(socket.SOMAXCONN)
            thread = threading.Thread(target=self._serve, args=(server, stopped), daemon=True)
            thread.start()
            try:
                yield
            finally:
                stop.send(b".")
                thread.join()

    def _serve(self, server: socket.socket, stopped: socket.socket) -> None:
        self._poll.register(server, select.POLLIN)
        self._poll.register(stopped, select.POLLIN)
        try:
            while True:
                for descriptor, event in self._poll.poll():
                    if descriptor == stopped.fileno():
                        return
                    if descriptor == server.fileno():
                        self._take_request(server)
                    elif event & select.POLLIN:
                        workspace = self._listeners[descriptor]
                        seccomp.answer(descriptor, partial(self._allows, workspace))
                    elif event & select.POLLHUP:
                        self._close(descriptor)
        finally:
            # From here on, every call that would have been held fails.
            for descriptor in tuple(self._listeners):
                self._close(descriptor)

    def _close(self, listener: int) -> None:
        self._poll.unregister(listener)
        del self._listeners[listener]
        os.close(listener)

    def _take_request(self, server: socket.socket) -> None:
        with server.accept()[0] as client, suppress(ConnectionError, EOFError):
            message, descriptors, _, _ = socket.recv_fds(client, _LONGEST_REQUEST, 1)
            name, request = pickle.loads(message)
            workspace = self._workspaces[name]
            reply = True
            if isinstance(request, _Join):
                # The reference takes the ranks' tensors from theirs.
                self._rules.launchers_folders.update(map(os.path.realpath, request.private))
                reply = seccomp.can_read(request.pid)
            elif isinstance(request, Access):
                reply = self._allows(workspace, request)
            elif descriptors:
                os.set_inheritable(descriptors[0], False)
                self._listeners[descriptors[0]] = workspace
                self._poll.register(descriptors[0], select.POLLIN)
            else:
                workspace.mirror.stop_waiting_for_lookups()
            client.send(bytes([reply]))

    def _allows(self, workspace: Workspace, access: Access) -> bool:
        try:
            return self._rules.allows(workspace, access)
        except CannotCheck as refusal:
            self._problem = self._problem or refusal
        except OSError as error:
            self._problem = self._problem or CannotCheck(
                f"a private copy of one of its files could not be made ({error}). If the "
                "temporary folder is full, point TMPDIR at another.",
                "unsafe_write",
            )
        return False


@contextmanager
def guarding(env: Mapping[str, str], writable: Sequence[str]) -> Iterator[Guard]:
    """A refusal takes the place of whatever else the block comes to."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        guard = Guard(stack.enter_context(Janitor()), env, writable)
        stack.enter_context(guard.serving())
        try:
            yield guard
        except Exception:
            guard.raise_if_refused()
            raise
        guard.raise_if_refused()


def _without_trackers(folder: Path) -> dict[str, str | None]:
    """Variables that keep experiment trackers from the user's real projects."""
    mlflow = (folder / "mlruns").as_uri()
    return {
        "WANDB_MODE": "disabled",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(folder / "comet"),
        "MLFLOW_TRACKING_URI": mlflow,
        "MLFLOW_REGISTRY_URI": mlflow,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        **dict.fromkeys(_MLFLOW_IDS),
    }

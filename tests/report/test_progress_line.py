import os
import re
import select
import sys
import time
from contextlib import contextmanager, redirect_stderr

import pytest

from gradparity._report import progress
from kit.reports import check

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def every_check_is_long(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_UPDATES", 0.01)
    monkeypatch.delenv("CI", raising=False)


@contextmanager
def stderr_on(connect):
    """Yields the other end of a new terminal or pipe."""
    reader, writer = connect()
    with open(reader, "rb"), open(writer, "w") as stream, redirect_stderr(stream):
        yield reader


def read_until(reader, ending):
    text = ""
    while not re.search(ending, text):
        assert select.select([reader], [], [], 60)[0], f"{ending!r} is not in {text!r}"
        text += os.read(reader, 4096).decode()
    return text


def shown_during_a_check(connect):
    with stderr_on(connect) as reader:
        check(steps=1, after_step=lambda model: time.sleep(0.1))
        print("end", file=sys.stderr, flush=True)
        return read_until(reader, "end").partition("end")[0]


def test_a_terminal_shows_each_step_while_it_lasts_and_is_left_clean():
    def wait_to_see_the_step(model, ctx):
        if ctx.mesh is None:  # the reference, which runs in this process
            read_until(terminal, rf"\rgradparity: step {ctx.step + 1} of 2, \d+ s *\r")

    with stderr_on(os.openpty) as terminal:
        check(steps=2, after_step=wait_to_see_the_step)
        assert "\n" not in read_until(terminal, r"\r {20,}\r$")


def test_a_log_gets_none():
    assert shown_during_a_check(os.pipe) == ""


def test_ci_gets_none_even_on_a_terminal(monkeypatch):
    assert "step 1 of 1" in shown_during_a_check(os.openpty)
    monkeypatch.setenv("CI", "true")
    assert shown_during_a_check(os.openpty) == ""


def test_a_short_check_shows_none(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    assert shown_during_a_check(os.openpty) == ""

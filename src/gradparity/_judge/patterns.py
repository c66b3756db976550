"""Matches the name patterns that users give."""

import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase

from gradparity._wording import some


def matching(argument: str, pattern: str, names: Collection[str]) -> list[str]:
    """The names that a shell-style pattern matches or, if there are none, a regular expression."""
    found = [name for name in names if fnmatchcase(name, pattern)]
    with suppress(re.error):
        found = found or [name for name in names if re.fullmatch(pattern, name)]
    if not found:
        raise ValueError(
            f"The pattern {pattern!r} in {argument} matches nothing. It must match whole names of "
            f"the plain model, with * for any text. The names are: {some(names, 8) or 'none'}."
        )
    return found

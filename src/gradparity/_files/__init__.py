"""Keeps the runs of a program from the user's files, and from each other's.

A run works in a `mirror` of the file system. Before it opens or changes a file, the `guard` in the
caller applies the `rules`. The kernel tells the guard of each such call (`seccomp`), or where it
cannot, Python does (`audit`). The `janitor` removes what is left, even if the caller is killed.
"""

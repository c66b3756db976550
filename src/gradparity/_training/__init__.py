"""What happens in one update of a program that the user wrote, on its ranks and on one process.

`watcher` finds the updates in a running program. `ranks` reports them, and `reference` makes a
second run of the program follow the ranks. `runs` starts both, and `checker` compares them.
"""

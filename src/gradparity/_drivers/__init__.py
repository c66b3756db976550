"""Makes events: our own `loop` on a rank, and the `watcher` of a program."""

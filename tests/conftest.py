import os

# Many tests start a fork server of their own, and with one hash seed they need not start two. The
# tests of hash seeds take this away.
os.environ.setdefault("PYTHONHASHSEED", "0")


def pytest_collection_modifyitems(config, items):
    """A run on a GPU leaves out the tests that would show nothing new there."""
    if os.environ.get("GRADPARITY_DEVICE") != "cuda":
        return
    left_out = [item for item in items if item.get_closest_marker("cpu_only")]
    items[:] = [item for item in items if not item.get_closest_marker("cpu_only")]
    config.hook.pytest_deselected(items=left_out)

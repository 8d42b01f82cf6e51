"""A lock for each estimator, kept outside it so that it can be copied and pickled."""

import os
import threading
import weakref

# `setdefault` is atomic, so no lock guards this table, and an interrupt cannot leave one held.
_locks: dict[int, "threading.RLock"] = {}


def get_lock(owner: object) -> "threading.RLock":
    """Return the reentrant lock of `owner`."""
    if (key := id(owner)) not in _locks:
        weakref.finalize(owner, _locks.pop, key, None)
    return _locks.setdefault(key, threading.RLock())


if hasattr(os, "register_at_fork"):  # the threads that hold them do not exist in a forked child
    os.register_at_fork(after_in_child=_locks.clear)

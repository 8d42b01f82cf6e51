"""A lock for each estimator, kept outside it so that it can be copied and pickled."""

import os
import threading
import weakref

_locks: "weakref.WeakValueDictionary[int, threading.RLock]"
_registry_lock: "threading.Lock"


def get_lock(owner: object) -> "threading.RLock":
    """Return the reentrant lock of `owner`. It exists while any thread holds or awaits it."""
    with _registry_lock:
        return _locks.setdefault(id(owner), threading.RLock())


def _reset_locks() -> None:
    global _locks, _registry_lock
    _locks, _registry_lock = weakref.WeakValueDictionary(), threading.Lock()


_reset_locks()
if hasattr(os, "register_at_fork"):  # the threads that hold them do not exist in a forked child
    os.register_at_fork(after_in_child=_reset_locks)

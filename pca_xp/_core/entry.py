"""What public calls run in: a context outside the compiler, and the lock of their estimator."""

import contextvars
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FunctionType


def entry_point[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` outside `torch.compile`, and in a copy of the caller's context.

    A fit branches on values, so a compiler must not trace it. The copy keeps an interrupt from
    leaving a context variable changed, such as NumPy's error state.
    """

    def run_in_context(*arguments: P.args, **options: P.kwargs) -> R:
        return contextvars.copy_context().run(function, *arguments, **options)

    # The compiler traces the assignment of an item, but loses that of a nonlocal variable.
    eager_variants: dict[str, Callable[P, R]] = {}

    @functools.wraps(function)
    def call_function(*arguments: P.args, **options: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:  # importing the compiler here would take a second
            return contextvars.copy_context().run(function, *arguments, **options)
        if not eager_variants:
            eager_variants["torch"] = sys.modules["torch"].compiler.disable(run_in_context)
        return eager_variants["torch"](*arguments, **options)

    return call_function


def wrap_public_members[T: type](cls: T) -> T:
    """Make each public method and property that `cls` defines an `entry_point`."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(entry_point(member.fget)))
        elif isinstance(member, FunctionType):
            setattr(cls, name, entry_point(member))
    return cls


# `setdefault` is atomic, so no lock guards this table, and an interrupt cannot leave one held.
_locks: dict[int, "threading.RLock"] = {}


def get_lock(owner: object) -> "threading.RLock":
    """Return the reentrant lock of `owner`."""
    if (key := id(owner)) not in _locks:
        weakref.finalize(owner, _locks.pop, key, None)
    return _locks.setdefault(key, threading.RLock())


if hasattr(os, "register_at_fork"):  # the threads that hold them do not exist in a forked child
    os.register_at_fork(after_in_child=_locks.clear)

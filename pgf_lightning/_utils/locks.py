"""Letting threads take turns with one object."""

import threading
from weakref import WeakKeyDictionary

# As attributes, locks would keep their owners from being copied or pickled.
_LOCKS: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()
_GUARD = threading.Lock()


def lock_of(owner: object) -> threading.RLock:
    with _GUARD:
        return _LOCKS.setdefault(owner, threading.RLock())

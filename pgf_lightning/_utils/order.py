"""Seeded orders of rows, in constant memory however many rows there are."""

import numpy as np

_ROUNDS = 8


def shuffled(positions: np.ndarray, size: int, seed: int, purpose: int) -> np.ndarray:
    """Where a seeded permutation of range(size) sends `positions`. Each `purpose` gives another one.

    A Feistel network permutes the numbers below a power of four. Those past `size` go round again.
    """
    bits = np.uint64(max((size - 1).bit_length() + 1, 4) // 2)
    mask = (np.uint64(1) << bits) - np.uint64(1)
    # NumPy promises never to change RandomState's stream, so a run resumes the same after an upgrade.
    keys = np.random.RandomState([seed, purpose]).randint(0, 2**63, _ROUNDS, dtype=np.uint64)
    values, todo = positions.astype(np.uint64), np.arange(len(positions))
    while len(todo):
        left, right = values[todo] >> bits, values[todo] & mask
        for round_key in keys:
            left, right = right, left ^ (mix(right + round_key) & mask)
        values[todo] = left << bits | right
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble unsigned 64-bit numbers, by SplitMix64's finaliser."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)

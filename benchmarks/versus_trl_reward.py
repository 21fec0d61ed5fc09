"""A reward under which no group can be skipped."""

import zlib


def noise(completion: str) -> float:
    """Different replies get different scores, so every advantage counts. It favours no length."""
    return zlib.crc32(completion.encode()) / 2**32

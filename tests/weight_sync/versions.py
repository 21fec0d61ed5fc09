"""Small ways to make and compare versions."""

import torch

from offbeat.weight_sync.host_copy import HostCopy


def bits(tensor):
    return tensor.detach().contiguous().view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


def same(left, right):
    """Equal bit for bit, so that NaNs and signed zeros count."""
    return left.keys() == right.keys() and all(torch.equal(bits(left[name]), bits(right[name])) for name in left)


def publish(chain, weights: HostCopy, new=None):
    """Publish the delta to `new` or, without it, an anchor."""
    anchor = new is None
    for part in list(weights.dense() if anchor else weights.diff(new.items())):
        chain.write_part(weights.version, part, anchor)
    return chain.publish(weights.version, weights.dense_bytes, anchor)

"""Python runs this in every process of the far node. In Ray's workers it times two calls, and changes nothing."""

import json
import os
import sys
import time
from typing import Any


def _note(activity: str, start: float) -> None:
    line = json.dumps({"activity": activity, "start": start, "end": time.time()})
    with open(os.environ["LINK_CALLS"], "a") as file:
        file.write(line + "\n")


def _tap() -> None:
    from offbeat.rollout.embedded.engine import EmbeddedEngine
    from offbeat.weight_sync.host_copy import HostCopy

    apply, update = HostCopy.apply, EmbeddedEngine.update

    def timed_apply(*arguments: Any) -> Any:
        start = time.time()
        patches = apply(*arguments)
        _note("decode", start)
        return patches

    async def timed_update(*arguments: Any) -> None:
        start = time.time()
        await update(*arguments)
        _note("pause", start)

    HostCopy.apply, EmbeddedEngine.update = timed_apply, timed_update  # type: ignore[method-assign,assignment]


if (
    sys.orig_argv[1:]
    and any(word.endswith("default_worker.py") for word in sys.orig_argv[1:3])
    and not any(word.endswith("setup_worker.py") for word in sys.orig_argv)
):
    _tap()

"""TransferQueue's side of the store benchmark. It runs in the peer's environment, on a local Ray of its own.

Each line of standard input asks for one pass, and is answered by a line that begins with `ANSWER`. It uses the built-in
storage backend, which binds to the address of Ray's node: loopback.

Two choices are for its speed: a whole group is one row, and the producer hands each batch's metadata straight to the
consumer, which then need not poll the controller. On one node, one storage unit means the fewest requests.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import time
from typing import Any

import numpy as np
import ray

from offbeat.actors.base import reduce_gc
from offbeat.actors.cluster import local_ray

ANSWER = "answer "
THREADS = {"TQ_NUM_THREADS": "1", "TQ_CLIENT_ZMQ_IO_THREADS": "1"}
AHEAD = 3  # batches that the producer may be ahead of the consumer


@ray.remote(enable_task_events=False)
class Client:
    def __init__(self) -> None:
        import transfer_queue

        transfer_queue.init()
        self._client = transfer_queue.get_client()

    def load(self, path: str, batch: int) -> None:
        import torch
        from tensordict import TensorDict

        fields = {name: torch.from_numpy(np.stack([values] * batch)) for name, values in np.load(path).items()}
        self._data = TensorDict(fields, batch_size=batch)

    def produce(self, consumer: Any, steps: int) -> int:
        """Returns the sum of all token ids that the consumer got."""
        sums: list[Any] = []
        for step in range(steps):
            if step >= AHEAD:
                ray.get(sums[step - AHEAD])
            sums.append(consumer.consume.remote(self._client.put(self._data, partition_id="train")))
        return sum(ray.get(sums))

    def consume(self, batch: Any) -> int:
        tokens = self._client.get_data(batch)["tokens"]
        self._client.clear_samples(batch)
        return int((tokens.values() if tokens.is_nested else tokens).numpy().sum())


def tune(_: object) -> None:
    """Collect garbage as seldom as Offbeat's side does."""
    gc.freeze()
    reduce_gc()


def main() -> None:
    os.environ.update(THREADS)
    with local_ray(8):
        import transfer_queue
        from omegaconf import OmegaConf
        from transfer_queue import interface

        backend = {"SimpleStorage": {"num_data_storage_units": 1}}
        transfer_queue.init(OmegaConf.create({"backend": backend}))
        producer, consumer = Client.remote(), Client.remote()  # type: ignore[attr-defined]
        servers = [interface._TQ_CONTROLLER, *interface._TQ_STORAGE["SimpleStorage"].values()]
        ray.get([each.__ray_call__.remote(tune) for each in (*servers, producer, consumer)])
        for line in sys.stdin:
            asked: dict[str, Any] = json.loads(line)
            ray.get([each.load.remote(asked["group"], asked["batch"]) for each in (producer, consumer)])
            began = time.perf_counter()
            total = ray.get(producer.produce.remote(consumer, asked["steps"]))
            print(f"\n{ANSWER}{json.dumps({'seconds': time.perf_counter() - began, 'total': total})}", flush=True)


if __name__ == "__main__":
    main()

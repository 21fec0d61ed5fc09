"""The store on real Ray, with this process as its rollout worker and its learner."""

import os
from statistics import median

import numpy as np
import psutil
import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from offbeat.actors.cluster import local_ray
from offbeat.actors.store_actor import StoreActor
from offbeat.experience.config import StoreError
from offbeat.experience.log import Commit, Log
from offbeat.experience.messages import Progress, Report, Span
from offbeat.experience.records import Outcome, Turn
from offbeat.orchestrator.preparation import prepare
from offbeat.orchestrator.recipe import load_recipe
from offbeat.orchestrator.run_folder import RunFolder
from offbeat.storage.files import StorageError
from offbeat.weight_sync.chain import Chain
from tests.clusters import until
from tests.runs import episodes, write_recipe

pytestmark = pytest.mark.slow

MB = 2**20


@pytest.fixture(scope="module", autouse=True)
def small_object_store():
    with local_ray(cpus=2, object_store_memory=100 * MB):
        yield


@pytest.fixture
def spec(tmp_path, model_folder):
    algorithm = {"group_size": 2, "groups_per_step": 2, "max_staleness": 1}
    recipe = write_recipe(tmp_path, model_folder(), algorithm=algorithm, run={"steps": 300}, store={"pacing": False})
    prepared, folder = prepare(load_recipe(recipe), print), RunFolder(tmp_path / "run")
    return prepared.store_spec(folder, folder.begin(prepared))


class Driver:
    def __init__(self, spec):
        self.actor = ray.remote(StoreActor).options(max_concurrency=100).remote("store")
        self.opened, self.assigned = self("start", spec), []
        self.version = self("fence", 0)
        self("join", "worker", 1000)
        self("report", "worker", Report((self.version,)))
        self("admit", 1)

    def __call__(self, method, *args):
        return ray.get(getattr(self.actor, method).remote(*args), timeout=60)

    def sample(self, tokens=1):
        """Finish all that the store has handed out."""
        assignments = self("poll", "worker").assignments
        self.assigned += assignments
        versions = np.array([-1] + [self.version] * tokens, np.int32)
        span = Span(0, np.full(tokens + 1, 7, np.int32), np.zeros(tokens + 1, np.float32), versions)
        done = [
            Progress(
                each.group_id, each.member, [span], outcome=Outcome("stop", float(each.member), {}, [Turn(tokens)])
            )
            for assignment in assignments
            for each in assignment.episodes
        ]
        self("report", "worker", Report((self.version,), done))

    def commit(self, step):
        batch = [group.group_id for group in self("take", step).groups]
        table = self("groups", step, batch)
        self("commit", Commit(step, [batch], {}))
        return table

    def publish(self, part=b"delta"):
        self.version += 1
        self("put_part", 0, self.version, part, False)
        self("publish", 0, self.version, len(part), False)
        self("announce", self.version)
        self("report", "worker", Report((self.version,)))


def test_a_replaced_learner_or_store_cannot_write(spec):
    old = Driver(spec)
    old.sample()
    old.commit(0)
    old("put_part", 0, 1, b"half of a delta", False)
    old("fence", 1)
    for call in [("put_part", 0, 1, b"the other half", False), ("publish", 0, 1, 10, False)]:
        with pytest.raises(StoreError, match="learner that has been replaced"):
            old(*call)
    assert list(spec.paths.weights.iterdir()) == []
    old("put_part", 1, 1, b"the new learner's", False)

    new = Driver(spec)
    assert (new.opened.steps, new.opened.heads) == ((1,), (0,))
    batch = [group.group_id for group in old("take", 1).groups]
    assert len(batch) == 2
    for call in [("publish", 1, 1, 10, False), ("commit", Commit(1, [batch], {})), ("check_lease",), ("conclude",)]:
        with pytest.raises(StorageError, match="another process has taken over"):
            old(*call)
    assert (Log(spec.paths.experience).count(), Chain(spec.paths.weights).head) == (1, 0)
    new.publish(b"the one meaning of version 1")
    chain = Chain(spec.paths.weights)
    assert [list(chain.parts(link)) for link in chain.links()] == [[b"the one meaning of version 1"]]


def test_a_store_resumed_at_step_40_admits_no_more_than_the_bound_while_the_learner_is_away(spec):
    store = Driver(spec)
    for step in range(40):
        store.sample()
        store.commit(step)
        store.publish()
    store("close")
    ray.kill(store.actor)

    store = Driver(spec)
    assert (store.opened.steps, store.opened.groups) == ((40,), 4)  # two steps of two groups; two of them were finished
    for _ in range(2):
        store.sample()
    assert [assignment.group_id for assignment in store.assigned] == [82, 83]
    for step in range(40, 43):
        store.commit(step)
        store.publish()
        store.sample()
    assert max(row["step"] - row["versions"][-1] for row in episodes(spec.paths.root)) == 1


def test_memory_levels_off_and_nothing_spills_though_six_times_the_object_store_passes_through(spec):
    store = Driver(spec)
    process, sizes = psutil.Process(store("location").pid), []
    for step in range(300):
        store.sample(tokens=16_000)
        assert store.commit(step).nbytes > 0.95 * MB
        store.publish(os.urandom(MB))
        (link,) = store("route", step, step + 1)
        assert [len(part) for part in ray.get(store("parts", link))] == [MB]
        if step % 10 == 9:
            store("put_part", 0, step + 1, b"anchor", True)
            store("publish", 0, step + 1, MB, True)
            store("prune", step + 1, 0)
        memory = process.memory_info()
        sizes.append(memory.rss - memory.shared)

    def stats():
        return get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats

    # Ray frees objects in batches, and the store holds a report until the journal has it.
    until(lambda: stats().object_store_bytes_used < 10 * MB, stats, timeout=5)
    assert stats().spilled_bytes_total == 0
    assert median(sizes[250:]) - median(sizes[100:150]) < 30 * MB  # a leak of either kind would add 150 MB

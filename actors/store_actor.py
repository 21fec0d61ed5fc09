"""The store's shell: it adds the clock, the disk and the object store to `experience.store.Store`.

It is the only writer of the log, the journal and the delta chain. Writes go through one thread, in order, each after a
check that this process still holds the lease.
"""

from __future__ import annotations

import asyncio
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import ray

from actors.shell import Shell
from actors.specs import EvalSet, RunPaths, SeatedGroup, StoreSpec
from actors.waiting import Watchers, within
from experience.config import StoreError
from experience.files import Lease, write_once
from experience.journal import Journal
from experience.log import Commit, Log, read_table, write_table
from experience.messages import Orders, Report
from experience.records import Group
from experience.schema import from_table, to_table
from experience.store import Store
from experience.summaries import evaluation_metrics, first_error, step_metrics
from weight_sync.chain import Chain, Link

T = TypeVar("T")

_POLL = 1.0  # seconds
_DISK_TIMEOUT = 1800.0  # seconds; the pulse goes on while a lost network disk holds the writing thread
_CACHED_LINKS = 2  # workers are at most about a version apart; one that is further behind reads from the disk


@dataclass(frozen=True)
class Opened:
    step: int  # the first that is not committed
    head: int
    groups: int  # recovered from the journal
    damage: str | None


@dataclass(frozen=True)
class Taken:
    groups: list[SeatedGroup]
    closed: bool  # the step has all its groups
    exhausted: bool  # it has none, and the prompts have run out


@dataclass(frozen=True)
class Summary:
    metrics: dict[str, float]
    error: str | None  # why one of the episodes is unscored


class StoreActor(Shell):
    async def start(self, spec: StoreSpec) -> Opened:
        if spec.paths:
            spec.paths.require_visible(spec.run_id, "store", ray.util.get_node_ip_address())
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="offbeat-eval-")
        self._spec, self._paths = spec, spec.paths or RunPaths(Path(self._scratch.name))
        self._thread = ThreadPoolExecutor(1, "store-disk")
        self._watchers = Watchers()
        self._commits: dict[int, asyncio.Task[None]] = {}
        self._recent: tuple[int, list[Group]] = (-1, [])  # the last commit, so that it need not be read back
        self._evaluations: dict[int, asyncio.Task[dict[str, Summary]]] = {}
        self._parts: dict[Link, asyncio.Task[list[ray.ObjectRef]]] = {}
        self._learner = -1  # the incarnation that may publish
        self._first_admission: float | None = None
        self._datasets = {**spec.datasets, **{each.dataset.name: each.dataset for each in spec.eval_sets}}
        opened = await self._disk(self._recover)
        if spec.paths:
            self._background(self._keep_journal())
        return opened

    def _recover(self) -> Opened:
        spec = self._spec
        self._lease = Lease(self._paths.leases)
        self._log, self._journal = Log(self._paths.experience), Journal(self._paths.journal)
        self._chain = Chain(self._paths.weights)
        step, head = self._log.count(), self._chain.head
        if not step - 1 <= head <= step:
            raise StoreError(
                f"{self._paths.root}: the log has {step} steps but the weights end at version {head}, so files are "
                "missing. Restore them from a copy, or fork a new run from a checkpoint with run.from."
            )
        events, damage = self._journal.read()
        self._store = Store(
            spec.groups,
            spec.order,
            spec.sampling,
            spec.steps,
            max_bytes=spec.config.max_mb * 2**20,
            advantage=spec.advantage.load() if spec.advantage else None,
            step=step,
            head=head,
            settled=self._log.settled_ids(),
            journal=events,
        )
        return Opened(step, head, self._store.ledger.outstanding, damage)

    # Rollout workers

    async def join(self, worker: str, capacity: int) -> None:
        self._store.join(worker, capacity)

    async def leave(self, worker: str) -> None:
        self._store.leave(worker)
        self._changed()

    async def poll(self, worker: str) -> Orders:
        await self._watchers.until(lambda: self._store.has_orders(worker), _POLL)
        orders = self._store.orders(worker)
        for assignment in orders.assignments:
            assignment.row = self._datasets[assignment.prompt.source][assignment.prompt.prompt_id].to_json()
        return orders

    async def report(self, worker: str, report: Report) -> None:
        self._store.report(worker, report)
        self._changed()

    async def route(self, have: int | None, want: int) -> list[Link]:
        return await self._disk(lambda: self._chain.route(have, want))

    async def parts(self, link: Link) -> list[ray.ObjectRef]:
        """The store owns these objects, so they outlive the learner that made them and are shared by all workers."""
        if link not in self._parts:
            self._parts[link] = asyncio.create_task(self._put_parts(link))
        task = self._parts[link]
        try:
            return await asyncio.shield(task)
        finally:
            kept = sorted(self._parts, key=lambda each: each.version)[-_CACHED_LINKS:]
            failed = task.done() and task.exception() is not None
            self._parts = {each: self._parts[each] for each in kept if not (failed and each == link)}

    async def _put_parts(self, link: Link) -> list[ray.ObjectRef]:
        return [await self._disk(lambda i=i: ray.put(self._chain.read(link, i))) for i in range(link.parts)]  # type: ignore[misc]

    async def model_bytes(self, name: str, offset: int, count: int) -> bytes:
        """A piece of the source model, for a node that has no copy."""

        def read() -> bytes:
            with (self._spec.model.folder / name).open("rb") as file:
                file.seek(offset)
                return file.read(count)

        return await asyncio.to_thread(read)

    # The controller

    async def admit(self, workers: int) -> None:
        """Begin admitting, once this many workers have reported, so that the first groups are spread over them."""
        crew = self._store.crew.workers
        await self._watchers.until(lambda: sum(each.version is not None for each in crew.values()) >= workers)
        self._store.admitting = True
        self._store.dispatch()
        self._changed()

    async def take(self, step: int) -> Taken:
        store = self._store
        while not (groups := store.take(step)) and store.ledger.step == step and not store.exhausted:
            if not store.ledger.outstanding:
                store.announce(step)  # a loop that holds versions back must not wait for groups that need them
            self._changed()
            await self._watchers.until(lambda: store.can_take, _POLL)
        self._changed()
        seated = [
            SeatedGroup(
                group.group_id,
                group.prompt.source,
                group.prompt.prompt_id,
                tuple(episode.outcome.reward for episode in group.episodes),
            )
            for group in groups
        ]
        return Taken(seated, store.ledger.step > step, store.ledger.step == step and store.exhausted)

    async def commit(self, commit: Commit) -> None:
        """Asking again, as a rebuilt learner does, waits for the same write."""
        if commit.step not in self._commits:
            self._commits = {commit.step: self._background(self._commit(commit))}
        await asyncio.shield(self._commits[commit.step])

    async def _commit(self, commit: Commit) -> None:
        await asyncio.gather(*self._evaluations.values())  # no newer version exists while one is being evaluated
        groups = self._store.closing(commit.step)
        given = [group_id for batch in commit.batches for group_id in batch]
        if self._store.ledger.step <= commit.step or sorted(given) != sorted(
            g.group_id for g in groups if not g.dropped
        ):
            raise StoreError(
                f"Step {commit.step}: the learner was not given each of the step's groups once. In the loop, pass "
                "every group of run.store.take(step) to run.learner.accumulate before run.learner.step()."
            )
        await self._write(lambda: self._log.write(commit, groups))
        self._recent = commit.step, groups
        self._store.committed(commit.step, groups)
        self._changed()

    async def committed(self, step: int) -> Commit:
        return await self._disk(lambda: self._log.commit(step))

    async def announce(self, version: int) -> None:
        self._store.announce(min(version, self._chain.head))
        self._changed()

    async def summary(self, step: int) -> Summary:
        groups, store = await self._committed_groups(step), self._store
        link = await self._disk(lambda: next((k for k in self._chain.links() if k.version == step + 1), None))
        metrics: dict[str, float] = {
            **step_metrics(groups, step),
            **({"sync/bytes": link.bytes, "sync/dense_bytes": link.dense_bytes} if link else {}),
            "store/outstanding": store.ledger.outstanding,
            "store/ready": store.ledger.ready,
            "store/bytes": store.held_bytes,
            "rollout/workers": len(store.crew.workers),
        }
        return Summary(metrics, first_error(groups))

    async def clock(self) -> tuple[float, int]:
        """Seconds since the first admission (or since the start, after a resume), and tokens sampled in all."""
        return time.monotonic() - (self._first_admission or time.monotonic()), self._store.sampled_tokens

    async def close(self, finished: bool) -> None:
        """Make durable all that has been reported."""
        self._store.admitting = False
        if self._spec.paths is None:
            self._scratch.cleanup()
            return
        if finished and (dropped := self._store.closing(None)):
            await self._write(lambda: self._log.write_dropped(dropped))
            self._store.committed(None, dropped)
        await self._flush(snapshot=finished)

    # Evaluation

    async def evaluate(self, version: int) -> None:
        await self.announce(version)
        self._evaluations = {version: self._background(self._evaluate_all(version))}
        await asyncio.sleep(0)

    async def evaluation(self, version: int) -> dict[str, Summary]:
        return await asyncio.shield(self._evaluations[version])

    async def _evaluate_all(self, version: int) -> dict[str, Summary]:
        sets = self._spec.eval_sets
        wanted = [each for each in sets if not self._paths.evaluation(each.name, version).exists()]
        for each in wanted:
            self._store.evaluate(each.dataset.name, each.prompt_ids, each.samples, each.sampling)
        self._changed()
        return {each.name: await self._evaluate(each, version, each in wanted) for each in sets}

    async def _evaluate(self, eval_set: EvalSet, version: int, sampling: bool) -> Summary:
        path, source = self._paths.evaluation(eval_set.name, version), eval_set.dataset.name
        if sampling:
            await self._watchers.until(lambda: self._store.has_evaluated(source))
            groups = self._store.evaluated(source)
            await self._write(lambda: write_table(path, to_table(groups, None, "evaluated")))
        else:
            groups = await self._disk(lambda: from_table(read_table(path)))
        metrics = evaluation_metrics(groups)
        if not (scores := path.with_suffix(".json")).exists():
            record = {"set": eval_set.name, "version": version, **metrics, "sampling": vars(eval_set.sampling)}
            await self._write(lambda: write_once(scores, json.dumps(record).encode() + b"\n"))
        return Summary(metrics, first_error(groups))

    # The learner

    async def groups(self, step: int, group_ids: list[int]) -> pa.Table:
        if self._store.holds(group_ids[0]):
            return to_table(self._store.groups(group_ids), step)
        by_id = {group.group_id: group for group in await self._committed_groups(step)}
        return to_table([by_id[group_id] for group_id in group_ids], step)

    async def fence(self, learner: int) -> int:
        """From now on only this incarnation of the learner may publish. Returns the chain's head."""
        self._learner = learner
        await self._write(self._chain.discard_unpublished)
        return self._chain.head

    async def put_part(self, learner: int, version: int, part: bytes, anchor: bool) -> None:
        self._require(learner)
        await self._write(lambda: self._chain.write_part(version, part, anchor))

    async def publish(self, learner: int, version: int, dense_bytes: int, anchor: bool) -> None:
        self._require(learner)
        await self._write(lambda: self._chain.publish(version, dense_bytes, anchor))

    async def wants_anchor(self, version: int, limit: float) -> bool:
        """Whether the chain is over the limit, and cannot yet be cut at this version."""
        links = await self._disk(self._chain.links)
        return sum(k.bytes for k in links) > limit and not any(k.anchor and k.version == version for k in links)

    async def prune(self, keep_from: int, limit: float) -> None:
        await self._write(lambda: self._chain.prune(keep_from) if self._chain.size > limit else None)

    async def check_lease(self) -> None:
        await self._disk(self._lease.check)

    def _require(self, learner: int) -> None:
        if learner != self._learner:
            raise StoreError("A learner that has been replaced tried to publish weights, and was refused.")

    # The disk

    async def _committed_groups(self, step: int) -> list[Group]:
        if self._recent[0] != step:
            self._recent = step, await self._disk(lambda: self._log.groups(step))
        return self._recent[1]

    async def _keep_journal(self) -> None:
        while True:
            await self._flush()
            await asyncio.sleep(self._spec.config.flush_interval)

    async def _flush(self, snapshot: bool = False) -> None:
        snapshot = snapshot or self._journal.wants_snapshot
        if (events := self._store.changes(snapshot)) or snapshot:
            await self._write(lambda: self._journal.write(events, snapshot))

    async def _write(self, job: Callable[[], Any]) -> None:
        def write() -> None:
            self._lease.check()
            job()

        with self._activity("write"):
            await self._disk(write)

    async def _disk(self, job: Callable[[], T]) -> T:
        try:
            return await within(_DISK_TIMEOUT, asyncio.get_running_loop().run_in_executor(self._thread, job))
        except OSError as error:  # TimeoutError is one
            cause = error.strerror or str(error) or f"no answer for {_DISK_TIMEOUT:g} s"
            raise StoreError(
                f"Cannot write {error.filename or self._paths.root}: {cause}. Free some space or mend the disk; "
                "the same command then resumes the run."
            ) from None

    def _changed(self) -> None:
        if self._first_admission is None and self._store.ledger.admitted:
            self._first_admission = time.monotonic()
        if self._store.failure:
            self._fail(self._store.failure)
        self._watchers.wake()

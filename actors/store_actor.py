"""The store's shell: it adds the clock, the disk and the object store to `experience.store.Store`.

It is the only writer of the logs, the journal and the delta chains. `policy` is an index among the trained policies.
"""

from __future__ import annotations

import asyncio
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import ray

from offbeat.actors.shell import Shell, collect_seldom
from offbeat.actors.specs import EvalSet, SeatedGroup, StoreSpec
from offbeat.actors.store_files import Disk, PolicyFiles
from offbeat.experience.config import StoreError
from offbeat.experience.journal import Journal
from offbeat.experience.log import Commit, read_table, write_table
from offbeat.experience.messages import PollResponse, Report
from offbeat.experience.policy_queue import PolicyQueue
from offbeat.experience.schema import SerializedTable, from_table, to_table
from offbeat.experience.store import Store
from offbeat.experience.summaries import evaluation_metrics, first_error, step_metrics
from offbeat.experience.waiting import Watchers
from offbeat.storage.files import write_once
from offbeat.storage.lease import Lease
from offbeat.storage.paths import RunPaths
from offbeat.weight_sync.chain import Link

_POLL = 1.0  # seconds


@dataclass(frozen=True)
class Opened:
    steps: tuple[int, ...]  # by policy, the first that is not committed
    heads: tuple[int, ...]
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
        collect_seldom()
        if spec.paths:
            spec.paths.require_visible(spec.run_id, "store", ray.util.get_node_ip_address())
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="offbeat-eval-")
        self._spec, self._paths = spec, spec.paths or RunPaths(Path(self._scratch.name))
        self._disk = Disk(self._paths.root, self._activity)
        self._watchers = Watchers()
        self._polls: dict[str, Watchers] = {}  # by worker, so that a report does not look at every worker's poll
        self._told: tuple[int, ...] = ()  # the versions that all polls were last woken for
        self._evaluations: dict[int, asyncio.Task[dict[str, Summary]]] = {}
        self._first_admission: float | None = None
        self._datasets = {**spec.datasets, **{each.dataset.name: each.dataset for each in spec.eval_sets}}
        opened = await self._disk.run(self._recover)
        if spec.paths:
            self._background(self._keep_journal())
        return opened

    def _recover(self) -> Opened:
        spec = self._spec
        self._disk.lease = Lease(self._paths.leases)
        self._journal = Journal(self._paths.journal)
        self._files = [PolicyFiles(self._paths.of(each.name), self._disk, spec.policies) for each in spec.lanes]
        lanes = [
            PolicyQueue(
                each.groups,
                each.steps,
                name=each.name,
                roles=[role for role, name in spec.policies.items() if name == each.name],
                advantage=each.advantage.load() if each.advantage else None,
                step=files.first_step,
                head=files.chain.head,
                settled=files.log.settled_ids(),
            )
            for each, files in zip(spec.lanes, self._files, strict=True)
        ]
        events, damage = self._journal.read()
        limits = spec.config
        self._store = Store(
            lanes, spec.order, spec.sampling, max_bytes=limits.max_mb * 2**20, pacing=limits.pacing, journal=events
        )
        steps = tuple(files.first_step for files in self._files)
        return Opened(steps, self._store.heads, max(lane.ledger.outstanding for lane in lanes), damage)

    # Rollout workers

    async def join(self, worker: str, capacity: int, foreign: bool = False) -> None:
        self._store.join(worker, capacity, foreign)

    async def leave(self, worker: str) -> None:
        self._store.leave(worker)
        self._polls.pop(worker, None)
        self._changed()

    async def poll(self, worker: str) -> PollResponse:
        await self._polls.setdefault(worker, Watchers()).until(lambda: self._store.poll_ready(worker), _POLL)
        orders = self._store.poll(worker)
        for assignment in orders.assignments:
            assignment.row = self._datasets[assignment.prompt.source][assignment.prompt.prompt_id].to_json()
        return orders

    async def report(self, worker: str, report: Report) -> None:
        self._store.report(worker, report)
        self._changed()

    async def route(self, have: int | None, want: int, policy: int = 0) -> list[Link]:
        return await self._disk.run(lambda: self._files[policy].chain.route(have, want))

    async def parts(self, link: Link, policy: int = 0) -> list[ray.ObjectRef]:
        return await self._files[policy].parts(link)

    async def model_bytes(self, fingerprint: str, name: str, offset: int, count: int) -> bytes:
        """A piece of a source model, for a node that has no copy."""

        def read() -> bytes:
            with (self._spec.models[fingerprint] / name).open("rb") as file:
                file.seek(offset)
                return file.read(count)

        return await asyncio.to_thread(read)

    # The controller

    async def admit(self, workers: int) -> None:
        """Begin admitting, once this many workers have reported, so that the first groups are spread over them."""
        balancer = self._store.balancer.workers
        await self._watchers.until(lambda: sum(each.versions is not None for each in balancer.values()) >= workers)
        self._store.admitting = True
        self._store.dispatch()
        self._changed()

    async def take(self, step: int, policy: int = 0) -> Taken:
        store, ledger = self._store, self._store.queues[policy].ledger
        while not (groups := store.take(step, policy)) and ledger.step == step and not store.exhausted(policy):
            if not ledger.outstanding:
                store.announce(step, policy)  # a loop that holds versions back must not wait for groups that need them
            self._changed()
            await self._watchers.until(lambda: store.can_take(policy), _POLL)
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
        return Taken(seated, ledger.step > step, ledger.step == step and store.exhausted(policy))

    async def commit(self, commit: Commit, policy: int = 0) -> None:
        """Asking again, as a rebuilt learner does, waits for the same write."""
        files = self._files[policy]
        if commit.step not in files.commits:
            files.commits = {commit.step: self._background(self._commit(commit, policy))}
        await asyncio.shield(files.commits[commit.step])

    async def _commit(self, commit: Commit, policy: int) -> None:
        await asyncio.gather(
            *self._evaluations.values()
        )  # the learner is never more than a step past what is evaluated
        groups, files = self._store.to_commit(commit.step, policy), self._files[policy]
        given = sorted(group_id for batch in commit.batches for group_id in batch)
        is_open = self._store.queues[policy].ledger.step <= commit.step
        if is_open or given != sorted(group.group_id for group in groups if not group.dropped):
            raise StoreError(
                f"Step {commit.step}: the learner was not given each of the step's groups once. In the loop, pass "
                "every group of run.store.take(step) to run.learner.accumulate before run.learner.step()."
            )
        if len(self._files) > 1:
            await self._flush()  # what one policy has trained on, a resume must not sample anew for another
        await self._disk.write(lambda: files.log.write(commit, groups))
        files.recent = commit.step, groups
        self._store.committed(commit.step, groups, policy)
        self._changed()

    async def committed(self, step: int, policy: int = 0) -> Commit:
        return await self._disk.run(lambda: self._files[policy].log.commit(step))

    async def announce(self, version: int, policy: int = 0) -> None:
        self._store.announce(min(version, self._files[policy].chain.head), policy)
        self._changed()

    async def summary(self, step: int, policy: int = 0) -> Summary:
        files, lane = self._files[policy], self._store.queues[policy]
        groups = await files.groups(step)
        link = files.chain.link(step + 1) or files.chain.link(step + 1, anchor=True)
        metrics: dict[str, float] = {
            **step_metrics(groups, step),
            **({"sync/bytes": link.bytes, "sync/dense_bytes": link.dense_bytes} if link else {}),
            "store/outstanding": lane.ledger.outstanding,
            "store/ready": lane.ledger.ready,
            "store/window": lane.pacer.window,
            "store/bytes": self._store.held_bytes,
            "rollout/workers": len(self._store.balancer.workers),
            "rollout/moves": self._store.balancer.moves,
        }
        return Summary(metrics, first_error(groups))

    async def clock(self) -> tuple[float, int]:
        """Seconds since the first admission (or since the start, after a resume), and tokens sampled in all."""
        return time.monotonic() - (self._first_admission or time.monotonic()), self._store.sampled_tokens

    async def conclude(self, policy: int = 0) -> None:
        """A policy has had its last step: log the groups that were dropped after it."""
        if dropped := self._store.to_commit(None, policy):
            await self._disk.write(lambda: self._files[policy].log.write_dropped(dropped))
            self._store.committed(None, dropped, policy)
        await self._flush(snapshot=True)

    async def close(self) -> None:
        """Make durable all that has been reported."""
        self._store.admitting = False
        if self._spec.paths is None:
            self._scratch.cleanup()
        else:
            await self._flush()
            await self._disk.run(lambda: None)  # with nothing new, an earlier flush may still be writing

    # Evaluation

    async def evaluate(self, versions: tuple[int, ...]) -> None:
        """It is known by the sum of the policies' versions."""
        for policy, version in enumerate(versions):
            self._store.announce(min(version, self._files[policy].chain.head), policy)
        sets = self._spec.eval_sets
        wanted = [each for each in sets if not self._paths.evaluation(each.name, sum(versions)).exists()]
        for each in wanted:
            self._store.evaluate(each.dataset.name, each.prompt_ids, each.samples, each.sampling)
        self._changed()

        async def evaluate_all() -> dict[str, Summary]:
            return {each.name: await self._evaluate(each, versions, each in wanted) for each in sets}

        self._evaluations = {sum(versions): self._background(evaluate_all())}

    async def evaluation(self, version: int) -> dict[str, Summary]:
        return await asyncio.shield(self._evaluations[version])

    async def _evaluate(self, eval_set: EvalSet, versions: tuple[int, ...], sampling: bool) -> Summary:
        path, source = self._paths.evaluation(eval_set.name, sum(versions)), eval_set.dataset.name
        if sampling:
            await self._watchers.until(lambda: self._store.has_evaluated(source))
            groups = self._store.evaluated(source)
            self._changed()
            await self._disk.write(lambda: write_table(path, to_table(groups, None, "evaluated", self._spec.policies)))
        else:
            groups = await self._disk.run(lambda: from_table(read_table(path)))
        metrics = evaluation_metrics(groups)
        if not (scores := path.with_suffix(".json")).exists():
            record = {"set": eval_set.name, "version": sum(versions), **metrics, "sampling": vars(eval_set.sampling)}
            if len(versions) > 1:
                record["versions"] = {lane.name: each for lane, each in zip(self._spec.lanes, versions, strict=True)}
            await self._disk.write(lambda: write_once(scores, json.dumps(record).encode() + b"\n"))
        return Summary(metrics, first_error(groups))

    # The learner

    async def groups(self, step: int, group_ids: list[int], policy: int = 0) -> SerializedTable:
        by_id = self._store.queues[policy].groups
        if group_ids[0] not in by_id:
            by_id = {group.group_id: group for group in await self._files[policy].groups(step)}
        return SerializedTable(to_table([by_id[group_id] for group_id in group_ids], step))

    async def fence(self, learner: int, policy: int = 0) -> int:
        """From now on only this incarnation of the learner may publish. Returns the chain's head."""
        files = self._files[policy]
        files.learner = learner
        await self._disk.write(files.chain.discard_unpublished)
        return files.chain.head

    async def put_part(self, learner: int, version: int, part: bytes, anchor: bool, policy: int = 0) -> None:
        self._files[policy].require(learner)
        await self._disk.write(lambda: self._files[policy].chain.write_part(version, part, anchor))

    async def publish(self, learner: int, version: int, dense_bytes: int, anchor: bool, policy: int = 0) -> None:
        self._files[policy].require(learner)
        await self._disk.write(lambda: self._files[policy].chain.publish(version, dense_bytes, anchor))

    async def wants_anchor(self, version: int, limit: float, policy: int = 0) -> bool:
        """Whether the chain is over the limit, and cannot yet be cut at this version."""
        chain = self._files[policy].chain
        return await self._disk.run(lambda: chain.size > limit and chain.link(version, anchor=True) is None)

    async def prune(self, keep_from: int, limit: float, policy: int = 0) -> None:
        chain = self._files[policy].chain
        await self._disk.write(lambda: chain.prune(keep_from) if chain.size > limit else None)

    async def check_lease(self) -> None:
        await self._disk.run(self._disk.lease.check)

    # The journal

    async def _keep_journal(self) -> None:
        while True:
            await self._flush()
            await asyncio.sleep(self._spec.config.flush_interval)

    async def _flush(self, snapshot: bool = False) -> None:
        snapshot = snapshot or self._journal.wants_snapshot
        if (events := self._store.changes(snapshot)) or snapshot:
            await self._disk.write(lambda: self._journal.write(events, snapshot))

    def _changed(self) -> None:
        if self._first_admission is None and any(lane.ledger.admitted for lane in self._store.queues):
            self._first_admission = time.monotonic()
        if self._store.failure:
            self._fail(self._store.failure)
        self._watchers.wake()
        news, heads = self._store.pop_notified(), self._store.heads
        for worker in self._polls.keys() & news if heads == self._told else self._polls:
            self._polls[worker].wake()
        self._told = heads

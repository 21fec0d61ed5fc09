"""The single controller: it starts the roles on Ray, runs the loop under supervision, and always leaves in order."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from offbeat.actors.cluster import connect
from offbeat.actors.handles import EnvPool, OutOfPrompts, RolloutPool, StoreHandle
from offbeat.actors.layout import Roles
from offbeat.actors.learner_group import LearnerGroup, Room
from offbeat.actors.store_actor import Opened, Summary
from offbeat.actors.supervisor import Supervisor, nodes
from offbeat.errors import OffbeatError
from offbeat.experience.log import Log
from offbeat.experience.waiting import all_of, first
from offbeat.orchestrator import loop as built_in
from offbeat.orchestrator.books import Books, Evaluations, Outlets
from offbeat.orchestrator.preparation import Prepared
from offbeat.orchestrator.recipe import to_tree
from offbeat.orchestrator.recorder import Recorder, read_lines
from offbeat.orchestrator.run import Run
from offbeat.orchestrator.run_folder import RunFolder
from offbeat.orchestrator.schema import Recipe
from offbeat.orchestrator.signals import StopSignals
from offbeat.orchestrator.terminal import Terminal, label
from offbeat.orchestrator.trackers import Trackers

T = TypeVar("T")
Loop = Callable[[Run], Awaitable[None]]

_FLUSH = 1.0  # seconds for the store's last write; `ray job stop` kills three seconds after it asks


def run_training(prepared: Prepared, folder: RunFolder, run_id: str, terminal: Terminal, loop: Loop | None) -> int:
    """Returns the sum of the policies' last versions, each of which is then in its `model/`."""
    recipe, recorder = prepared.recipe, Recorder(folder, terminal)
    trackers = Trackers(recipe.monitor, folder.root, run_id, to_tree(recipe), terminal.say)
    out, policies = Outlets(recorder, terminal, trackers), prepared.trained
    folders = [folder.of(policy.name) for policy in policies]

    async def train(supervisor: Supervisor, store: StoreHandle) -> int:
        lanes = [lane for lane, policy in enumerate(policies) if folders[lane].finished_at(policy) is None]
        shared = Room(supervisor, "learner", len(lanes)) if "learner" in supervisor.demands else None
        learners = {
            lane: LearnerGroup(
                supervisor,
                policies[lane].learner_spec(folders[lane], run_id, lane),
                store,
                shared or Room(supervisor, f"learner-{policies[lane].name}"),
            )
            for lane in lanes
        }
        environments = EnvPool(supervisor, prepared.task)
        rollout = RolloutPool(supervisor, prepared.rollout_spec(), store, environments)
        if prepared.foreign:
            RolloutPool(supervisor, prepared.rollout_spec(foreign=True), store, environments)
        opened = await store.start(prepared.store_spec(folder, run_id))
        _note_resume(opened, policies, folders, recorder)

        def versions() -> tuple[int, ...]:
            steps = enumerate(opened.steps)
            return tuple(max(step, learners[lane].version) if lane in learners else step for lane, step in steps)

        evaluations = Evaluations(supervisor, store, out, recipe.eval, versions)
        if not any(opened.steps):
            await evaluations.start_if_due()
        await environments.ready()
        await store.call("admit", recipe.rollout.fewest + (recipe.foreign.fewest if prepared.foreign else 0))
        for lane, learner in learners.items():
            await learner.caught_up()
            rollout.adopt(learner.version, lane)
        rollout.grow()
        await evaluations.start_if_due()
        playing = set(lanes)

        async def train_policy(lane: int) -> int | None:
            """Returns the epochs, if they ran out."""
            policy, learner, own, epochs = policies[lane], learners[lane], folders[lane], None
            recorded = max((int(line["step"]) + 1 for line in read_lines(own.metrics)), default=0)
            books = Books(supervisor, store, out, folder.root.name, policy.name, lane, recorded)
            await books.catch_up(learner.version, learner.metrics)
            try:
                await (loop or _loop(prepared))(Run(store, learner, rollout, policy.steps, books, evaluations))
            except OutOfPrompts:
                epochs = recipe.data.epochs
            if epochs or learner.version >= policy.steps:
                await store.call("conclude", lane)
            elif playing != {lane}:  # its seats would hold the others up
                raise OffbeatError(f"run.loop left {policy.name} early. Set policies.{policy.name}.steps instead.")
            if epochs and not learner.version:
                raise OffbeatError(
                    f"{label(policy.name)}Every group was dropped, so nothing was trained. See `reason` and `info` in "
                    "experience/."
                )
            rollout.adopt(learner.version, lane)
            await books.catch_up(learner.version)
            playing.remove(lane)
            if not playing:
                await store.call("close")
                await evaluations.start_if_due(last=True)
            await learner.finish(own.export_path(learner.version))
            return epochs

        ends = await all_of(map(train_policy, lanes))
        await evaluations.finished()
        await store.call("close")
        for lane, epochs in zip(lanes, ends, strict=True):
            folders[lane].place_model(learners[lane].version, epochs)
        recorder.event("finished", version=sum(versions()))
        return sum(versions())

    done = {policy.name: Log(own.experience).count() for policy, own in zip(policies, folders, strict=True)}
    with contextlib.closing(trackers), terminal.progress(done, {policy.name: policy.steps for policy in policies}):
        return _supervised(prepared, prepared.roles(), recorder, train)


def run_evaluation(prepared: Prepared, terminal: Terminal) -> dict[str, Summary]:
    async def evaluate(supervisor: Supervisor, store: StoreHandle) -> dict[str, Summary]:
        environments = EnvPool(supervisor, prepared.task)
        rollout = RolloutPool(supervisor, prepared.rollout_spec(), store, environments)
        await store.start(prepared.store_spec(None, ""))
        await environments.ready()
        await rollout.ready()
        rollout.grow()
        await store.call("evaluate", (0,) * len(prepared.trained))
        return dict(await store.call("evaluation", 0))

    return _supervised(prepared, prepared.roles(training=False), Recorder(None, terminal), evaluate)


def _loop(prepared: Prepared) -> Loop:
    if (code := prepared.loop) is None:
        return built_in.train

    async def users(run: Run) -> None:
        try:
            await code.load("train")(run)
        except Exception as error:
            if type(error).__module__ != "builtins":
                raise
            raise OffbeatError(f"{code.describe(error)}. Fix the loop; the same command resumes the run.") from None

    return users


def _supervised(
    prepared: Prepared,
    roles: Roles,
    recorder: Recorder,
    job: Callable[[Supervisor, StoreHandle], Coroutine[Any, Any, T]],
) -> T:
    config = prepared.recipe.cluster

    async def main(local: bool) -> T:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        demands = roles.demands(sum(node.get("GPU", 0) for node in nodes()), cores if local else None)
        supervisor = Supervisor(config, demands, recorder)
        supervisor.check_fit()
        store = StoreHandle(supervisor)
        try:
            return await first(signals.wait(), supervisor.run(job(supervisor, store)))
        finally:
            await supervisor.stop_tasks()
            await store.flush(_FLUSH)
            if not local:  # a local Ray ends with us, and may be past answering
                supervisor.release()
            recorder.write_timeline()

    with StopSignals() as signals, connect(config.address, roles.cpus, config.dashboard) as cluster:
        signals.listen()  # again, since Ray sets a handler of its own
        token = f" (it asks for the token in {cluster.token_path})" if cluster.token_path else ""
        message = f"Ray dashboard: {cluster.dashboard}{token}" if cluster.dashboard else None
        recorder.event("connected", message, pid=os.getpid(), dashboard=cluster.dashboard)
        return _run(main(cluster.local))


def _run(job: Coroutine[Any, Any, T]) -> T:
    if asyncio._get_running_loop() is None:
        return asyncio.run(job)
    with ThreadPoolExecutor(1) as thread:  # a notebook's own loop holds this one
        return thread.submit(asyncio.run, job).result()


def _note_resume(opened: Opened, policies: list[Prepared], folders: list[RunFolder], recorder: Recorder) -> None:
    if opened.damage:
        recorder.event("damaged", f"{opened.damage}, so the work in flight after it is sampled again.")
    for policy, folder, step in zip(policies, folders, opened.steps, strict=True):
        _note_changes(folder, step, policy, recorder)
        if any(opened.steps) or opened.groups:
            message = f"Resuming at step {step}, with {opened.groups} groups in flight."
            recorder.event("resumed", message, policy.name, step=step)


def _note_changes(folder: RunFolder, step: int, policy: Prepared, recorder: Recorder) -> None:
    """Each commit holds its settings anyway. This tells the user which differ from the last one's."""
    if not step:
        return
    defaults = to_tree(Recipe(policy.recipe.model, policy.recipe.data))
    was = Log(folder.experience).commit(step - 1).settings["recipe"]
    for name, section in defaults.items():  # an earlier release had fewer keys
        was[name] = section | was.get(name, {}) if isinstance(section, dict) else was.get(name, section)
    before, after = (dict(_leaves(tree)) for tree in (was, to_tree(policy.recipe)))
    for key in {**before, **after}:
        old, value = before.get(key), after.get(key)
        # A path may move freely: the files behind it were compared by content.
        if old != value and not all(os.sep in str(each) for each in (old, value)):
            message = f"{key} changes from {old} to {value} at step {step}."
            recorder.event("changed", message, policy.name, key=key, old=old, new=value, step=step)


def _leaves(tree: dict[str, Any] | list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        nested = isinstance(value, dict | list | tuple)
        yield from _leaves(value, f"{prefix}{key}.") if nested else [(f"{prefix}{key}", value)]

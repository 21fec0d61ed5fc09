"""The single controller: it starts the roles on Ray, runs the loop under supervision, and always leaves in order."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from actors.cluster import connect
from actors.handles import EnvPool, OutOfPrompts, RolloutPool, StoreHandle
from actors.layout import Roles
from actors.learner_group import LearnerGroup
from actors.store_actor import Summary
from actors.supervisor import Supervisor, nodes
from actors.waiting import first
from experience.log import Log
from orchestrator import loop as built_in
from orchestrator.errors import OffbeatError
from orchestrator.preparation import Prepared
from orchestrator.recipe import to_tree
from orchestrator.recorder import Recorder, read_lines
from orchestrator.run import Books, Run
from orchestrator.run_folder import RunFolder
from orchestrator.signals import StopSignals
from orchestrator.terminal import Terminal
from orchestrator.trackers import Trackers

T = TypeVar("T")
Loop = Callable[[Run], Awaitable[None]]

_FLUSH = 1.0  # seconds for the store's last write; `ray job stop` kills three seconds after it asks


def run_training(prepared: Prepared, folder: RunFolder, run_id: str, terminal: Terminal, loop: Loop | None) -> int:
    """Returns the last version, which is then in `model/`."""
    recipe, recorder = prepared.recipe, Recorder(folder, terminal)
    trackers = Trackers(recipe.monitor, folder.root, run_id, to_tree(recipe), terminal.say)

    async def train(supervisor: Supervisor, store: StoreHandle) -> int:
        learner = LearnerGroup(supervisor, prepared.learner_spec(folder, run_id), store)
        environments = EnvPool(supervisor, prepared.task)
        rollout = RolloutPool(supervisor, prepared.rollout_spec(), store, environments)
        opened = await store.start(prepared.store_spec(folder, run_id))
        step = opened.step
        _note_changes(folder, step, to_tree(recipe), recorder)
        if opened.damage:
            recorder.event("damaged", f"{opened.damage}, so the work in flight after it is sampled again.")
        if step or opened.groups:
            recorder.event("resumed", f"Resuming at step {step}, with {opened.groups} groups in flight.", step=step)
        recorded = max((int(line["step"]) + 1 for line in read_lines(folder.metrics)), default=0)
        books = Books(supervisor, store, recipe.eval, recorder, terminal, trackers, folder.root.name, recorded)
        if not step:
            await books.evaluate_if_due(0)
        await environments.ready()
        await store.call("admit", recipe.rollout.fewest)
        await learner.caught_up()
        rollout.grow()
        rollout.adopt(step)
        await books.catch_up(step, learner.metrics)
        await books.evaluate_if_due(step)

        exhausted = False
        try:
            await (loop or _loop(prepared))(Run(store, learner, rollout, prepared.steps, books))
        except OutOfPrompts:
            exhausted = True

        version = learner.version
        if exhausted and not version:
            await store.call("close", True)
            raise OffbeatError(
                "Every group was dropped, so nothing was trained. See `reason` and `info` in experience/."
            )
        await store.call("close", exhausted or version >= prepared.steps)
        await books.catch_up(version)
        await books.evaluate_if_due(version, last=True)
        await learner.finish(folder.export_path(version))
        await books.evaluated()
        await store.call("close", False)
        folder.place_model(version, recipe.data.epochs if exhausted else None)
        recorder.event("finished", version=version)
        return version

    with contextlib.closing(trackers), terminal.progress(Log(folder.experience).count(), prepared.steps):
        return _supervised(prepared, prepared.roles(), recorder, train)


def run_evaluation(prepared: Prepared, terminal: Terminal) -> dict[str, Summary]:
    async def evaluate(supervisor: Supervisor, store: StoreHandle) -> dict[str, Summary]:
        environments = EnvPool(supervisor, prepared.task)
        rollout = RolloutPool(supervisor, prepared.rollout_spec(), store, environments)
        await store.start(prepared.store_spec(None, ""))
        await environments.ready()
        await rollout.ready()
        rollout.grow()
        await store.call("evaluate", 0)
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


def _note_changes(folder: RunFolder, step: int, now: dict[str, Any], recorder: Recorder) -> None:
    """Each commit holds its settings anyway. This tells the user which differ from the last one's."""
    if not step:
        return
    before, after = (dict(_leaves(tree)) for tree in (Log(folder.experience).commit(step - 1).settings["recipe"], now))
    for key in {**before, **after}:
        old, value = before.get(key), after.get(key)
        # A path may move freely: the files behind it were compared by content.
        if old != value and not all(os.sep in str(each) for each in (old, value)):
            message = f"{key} changes from {old} to {value} at step {step}."
            recorder.event("changed", message, key=key, old=old, new=value, step=step)


def _leaves(tree: dict[str, Any] | list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        nested = isinstance(value, dict | list | tuple)
        yield from _leaves(value, f"{prefix}{key}.") if nested else [(f"{prefix}{key}", value)]

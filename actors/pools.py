"""The pools of environment workers, of reward workers and of rollout workers."""

from __future__ import annotations

from offbeat.actors.env_actor import EnvActor
from offbeat.actors.handle import A, Actor
from offbeat.actors.reward_actor import RewardActor
from offbeat.actors.rollout_actor import RolloutActor
from offbeat.actors.specs import RolloutSpec
from offbeat.actors.store_handle import StoreHandle
from offbeat.actors.supervisor import Role, Supervisor
from offbeat.envs.rewards.model import Model, reward_roles
from offbeat.envs.task import Task
from offbeat.waiting import Waiters


class WorkerPool(Role[A]):
    """Interchangeable workers, each restarted by itself. Those beyond the minimum start when there is room."""

    def __init__(self, supervisor: Supervisor, store: StoreHandle) -> None:
        self._supervisor, self._store, self.needs = supervisor, store, store
        self._demand = supervisor.demands[self.role]
        self._placed: set[Actor[A]] = set()
        self._ready: set[Actor[A]] = set()
        self._waiters = Waiters()
        self._add(range(self._demand.fewest))

    async def ready(self) -> None:
        await self._waiters.until(lambda: len(self._ready) >= self._demand.fewest)

    def grow(self) -> None:
        """Ask for the optional workers. Call it once all other roles are placed."""
        self._add(range(self._demand.fewest, self._demand.most))

    async def start(self, actors: list[Actor[A]], incarnation: int) -> None:
        self._placed.update(actors)
        await self._start_worker(actors[0])
        self._ready.update(actors)
        self._waiters.wake()

    async def stopped(self, actors: list[Actor[A]]) -> None:
        self._placed.difference_update(actors)
        self._ready.difference_update(actors)
        await self._remove_worker(actors[0])

    def can_wait(self) -> bool:
        return len(self._placed) >= self._demand.fewest

    def _add(self, indices: range) -> None:
        supervisor = self._supervisor
        for index in indices:
            supervisor.tasks.spawn(supervisor.supervise(self, [f"{self.role}-{index}"], supervisor.reserve(self.role)))

    async def _start_worker(self, worker: Actor[A]) -> None:
        raise NotImplementedError

    async def _remove_worker(self, worker: Actor[A]) -> None:
        raise NotImplementedError


class RewardPool(WorkerPool[RewardActor]):
    """The workers of one reward model. Environment workers call them directly, and are told when the list changes."""

    kind = RewardActor
    reads_run = False

    def __init__(self, supervisor: Supervisor, reward: Model, store: StoreHandle) -> None:
        self.role, self._reward = reward.role, reward
        self.callers: set[Actor[EnvActor]] = set()
        self._serving: dict[str, RewardActor] = {}
        super().__init__(supervisor, store)

    def subscribe(self, *callers: Actor[EnvActor]) -> None:
        self.callers.update(callers)
        for caller in callers:
            caller.submit(EnvActor.set_reward_workers, self.role, self._serving)

    async def _start_worker(self, worker: Actor[RewardActor]) -> None:
        client, store = self._supervisor.starting(worker), await self._store.actor()
        await client.start(self._reward, store.remote, self._demand.threads, self._demand.gpus)
        self._serving[worker.name] = worker.remote
        self.subscribe(*self.callers)

    async def _remove_worker(self, worker: Actor[RewardActor]) -> None:
        self._serving.pop(worker.name, None)
        self.subscribe(*self.callers)


class EnvPool(WorkerPool[EnvActor]):
    """Rollout workers call these directly, and are told whenever the list changes. It starts the reward pools too."""

    kind, role = EnvActor, "env"
    reads_run = False

    def __init__(self, supervisor: Supervisor, task: Task, store: StoreHandle) -> None:
        self.callers: set[Actor[RolloutActor]] = set()
        self._task = task
        self._ids: dict[Actor[EnvActor], str] = {}  # with which each worker's session names begin
        self._rewards = [RewardPool(supervisor, reward, store) for reward in reward_roles(task.terms).values()]
        super().__init__(supervisor, store)

    async def ready(self) -> None:
        await super().ready()
        for pool in self._rewards:
            await pool.ready()

    def subscribe(self, *callers: Actor[RolloutActor]) -> None:
        self.callers.update(callers)
        for caller in callers:
            caller.submit(RolloutActor.set_environments, {key: worker.remote for worker, key in self._ids.items()})

    async def _start_worker(self, worker: Actor[EnvActor]) -> None:
        self._ids[worker] = await self._supervisor.starting(worker).start(self._task)
        for pool in self._rewards:
            pool.subscribe(worker)
        self.subscribe(*self.callers)

    async def _remove_worker(self, worker: Actor[EnvActor]) -> None:
        self._ids.pop(worker, None)
        for pool in self._rewards:
            pool.callers.discard(worker)
        self.subscribe(*self.callers)


class RolloutPool(WorkerPool[RolloutActor]):
    kind = RolloutActor

    def __init__(self, supervisor: Supervisor, spec: RolloutSpec, store: StoreHandle, environments: EnvPool) -> None:
        self._foreign = any(engine.foreign for engine in spec.engines)
        self.role = "foreign" if self._foreign else "rollout"
        self._spec, self._environments = spec, environments
        self._engines: set[str] = set()
        super().__init__(supervisor, store)

    async def _start_worker(self, worker: Actor[RolloutActor]) -> None:
        client, store = self._supervisor.starting(worker), await self._store.actor()
        demand = self._demand
        engine = await client.start(self._spec, store.remote, demand.threads, demand.gpus, demand.takes_idle_cores)
        if engine not in self._engines:
            self._engines.add(engine)
            message = f"{'Foreign engine' if self._foreign else 'Engine'}: {engine}"
            self._supervisor.observer.event("engine", message, engine=engine, gpus=self._demand.gpus)
        self._environments.subscribe(worker)
        await self._store.client.join(worker.name, self._spec.config.concurrency, self._foreign)
        await client.serve()

    async def _remove_worker(self, worker: Actor[RolloutActor]) -> None:
        self._environments.callers.discard(worker)
        await self._store.client.leave(worker.name)

"""What a rank holds between steps: its share of the policy and the optimizer's state, the critic, the frozen models.

Between steps the policy computes with exactly the version that `weights` holds.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import torch
import xxhash
from torch import Tensor, nn

from offbeat.learner.config import LearnerConfig, LearnerError, Settings
from offbeat.learner.critic import Critic
from offbeat.learner.gloo import communicate_in_place
from offbeat.learner.heap import keep_freed_memory
from offbeat.learner.in_place import accumulate_in_place
from offbeat.learner.logprob_model import LogprobModel
from offbeat.learner.optimizer import Optimizer, assign, hidden_matrices
from offbeat.learner.probe import Probe
from offbeat.learner.ranks import Ranks
from offbeat.learner.shards import fill, read_region
from offbeat.learner.state import StateFiles
from offbeat.learner.swap import Swap
from offbeat.learner.tower import Tower
from offbeat.models.config import LoraConfig, ModelConfig, ModelError, has_source_names
from offbeat.models.kernels import use_gpu_kernels
from offbeat.models.loading import load_empty, published_places, trained_parameters
from offbeat.models.lora import is_adapter
from offbeat.models.names import Place
from offbeat.models.slices import Source
from offbeat.storage.paths import StoredPath
from offbeat.weight_sync.config import WeightSyncConfig
from offbeat.weight_sync.host_copy import HostCopy

COMPUTE = {"cpu": torch.float32, "cuda": torch.bfloat16}


class TrainedModel:
    """Every call is collective."""

    def __init__(
        self,
        model: ModelConfig,
        sync: WeightSyncConfig,
        settings: Settings,
        ranks: Ranks,
        teacher: ModelConfig | None,
        offset_seed: int | None,
        media: StoredPath | None,
    ) -> None:
        self._model, self._sync, self._offset_seed, self._media, self.ranks = model, sync, offset_seed, media, ranks
        self._compute, self._published = COMPUTE[ranks.device.type], getattr(torch, sync.dtype)

        if ranks.sharded and not ranks.gpu:  # the probe gathers weights too
            keep_freed_memory(sharded=True)
        module, source = self._load()
        whole = trained_parameters(module)
        # A run that began before the source's names also began before Muon trained experts, and keeps its optimizer.
        names, matrices = list(whole), hidden_matrices(module, whole, by_expert=has_source_names(model))
        self._places: dict[str, dict[str, Place]] = {name: {} for name in names}  # by parameter and published name
        for name, place in published_places(module).items():
            self._places[place.parameter][name] = place
        self.policy = self._on_device(module, source, model)
        Probe(self.policy).run()
        parameters = {name: module.get_parameter(name) for name in names} | self.policy.tower.replicas.shards
        self.optimizer = Optimizer(parameters, matrices, self._published, ranks, settings.learner.offload)
        self.weights = self._host_copy(source)
        del source
        self._start_masters()
        self._speed_up(module)
        self.critic = Critic(module, ranks)  # whatever the algorithm: a replay may meet steps that had another
        self._files = StateFiles(self.optimizer, settings.learner.timeout, self.critic)
        self._first_adapter = {
            name: weight.to("cpu", copy=True) for name, weight in self.optimizer.weights.items() if is_adapter(name)
        }
        self._reference = self._load_reference() if settings.loss.kl and not self._first_adapter else None
        self.teacher = None if teacher is None else self._load_teacher(teacher)
        self._swap = Swap(ranks.device)
        if not ranks.gpu:
            keep_freed_memory(ranks.sharded)

    @property
    def swapped_out(self) -> bool:
        return self._swap.out

    def update(self, config: LearnerConfig, lr: float, divisor: float) -> None:
        """One update by the gradient over `divisor`."""
        self._files.wait()
        self.optimizer.step(config, lr, divisor)
        self.policy.tower.invalidate()

    def zero_gradients(self) -> None:
        self.optimizer.zero_gradients()
        self.critic.optimizer.zero_gradients()

    def publish(self, changed: bool) -> Iterator[bytes]:
        # After a skipped step the masters may still round to something other than an adopted version.
        yield from self.weights.diff(self._updated() if changed else list(self.weights.tensors.items()))

    def adopt(self, version: int, parts: Iterable[bytes]) -> bool:
        self._files.wait()
        replayed = self._digest()
        self.weights.apply(version, parts)
        self._take_version()
        return self._digest() == replayed

    def restore(self, checkpoint: StoredPath | None, links: Iterable[tuple[int, Iterable[bytes]]]) -> None:
        self._files.wait()
        for version, parts in links:
            self.weights.apply(version, parts)
        if checkpoint is None:
            self._start_masters()
            self.critic.reset()
        elif (saved := self._files.load(checkpoint)) != self.weights.version:
            raise LearnerError(
                f"{checkpoint} holds version {saved}, but the weights were brought to version {self.weights.version}. "
                "Use the checkpoint and the chain of one run."
            )
        self._take_version()

    def save(self, folder: StoredPath) -> Future[None]:
        return self._files.save(folder, self.weights.version)

    def swap_out(self) -> None:
        if self._swap.moves:
            self._files.wait()  # a save may read the live tensors
            self.weights.free_device()
        models = [model for model in (self.policy, self._reference, self.teacher) if model is not None]
        tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
        optimizer = self.optimizer
        tensors += self.policy.tower.replicas.shards.values()
        tensors += optimizer.gradients.values()
        if not optimizer.offload:
            tensors += [*optimizer.masters.values(), *optimizer.moments.values()]
        self._swap.swap_out(tensors)

    def swap_in(self) -> None:
        self._swap.swap_in()

    def close(self) -> None:
        self._files.close()

    @contextmanager
    def starting_policy(self) -> Iterator[LogprobModel]:
        if self._first_adapter:  # the base model is frozen, so the starting policy needs no copy of it
            self._files.wait()  # in fp32, a save may read these very tensors
            current = {name: weight.clone() for name, weight in self.optimizer.weights.items()}
            assign(self.optimizer.weights, self._first_adapter)
            self.policy.tower.invalidate()
            try:
                yield self.policy
            finally:
                assign(self.optimizer.weights, current)
                self.policy.tower.invalidate()
            return
        if self._reference is None:  # a loop has turned the KL term on in mid-run
            self._reference = self._load_reference()
        self._reference.imitate(self.policy)  # whose first image may have cost it a shortcut
        yield self._reference

    def _as_published(self, parameter: str, rows: Tensor) -> Iterator[tuple[str, int, Tensor]]:
        """Views of this rank's rows of a parameter, each with the name that deltas have and its flat position there."""
        for name, place in self._places[parameter].items():
            yield name, *place.within(rows, self.optimizer.layouts[parameter].start)

    def _updated(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's share of the next version. Rows that other ranks hold are fetched as they are asked for."""
        for parameter, weight in self.optimizer.weights.items():
            exact = weight.dtype in (torch.float32, self._published)  # and on the device, which a master may not be
            part = weight if exact else self.optimizer.masters[parameter]
            rows = self.optimizer.layouts[parameter].to_rows(part, self._published)
            yield from ((name, view) for name, _, view in self._as_published(parameter, rows))
            if self.optimizer.offload or self.ranks.world == 1:  # no room on the device for the version before
                self.weights.free_device()

    def _host_copy(self, source: Source) -> HostCopy:
        views, starts = {}, {}
        for parameter, layout in self.optimizer.layouts.items():
            rows = read_region(source, parameter, layout.rows, torch.empty(layout.rows.shape, dtype=self._published))
            for name, start, view in self._as_published(parameter, rows):
                starts[name], views[name] = start, view
        shapes = {name: place.shape for places in self._places.values() for name, place in places.items()}
        return HostCopy(views, self._sync, starts=starts, shapes=shapes)

    @torch.no_grad()
    def _write_version(self, parts: dict[str, Tensor]) -> None:
        """Fill the weights or the masters from the host copies of all ranks."""
        for parameter, part in parts.items():
            layout = self.optimizer.layouts[parameter]
            rows = layout.room_for_rows(part, self._published)
            assign({name: view for name, _, view in self._as_published(parameter, rows)}, self.weights.tensors)
            layout.from_rows(rows, part)

    def _take_version(self) -> None:
        self._write_version(self.optimizer.weights)
        self.policy.tower.invalidate()

    def _start_masters(self) -> None:
        self._write_version(self.optimizer.masters)
        self.optimizer.start(None if self._offset_seed is None else f"{self._offset_seed}/{self.weights.version}")

    def _digest(self) -> int:
        """A hash of the weights that this rank computes with, which after an update are its masters, rounded."""
        digest = xxhash.xxh3_64()
        for weight in self.optimizer.weights.values():
            digest.update(weight.float().cpu().contiguous().numpy())
        return digest.intdigest()

    def _load(self) -> tuple[nn.Module, Source]:
        """Version 0, in a type that holds it exactly."""
        return load_empty(self._model, self._sync.dtype, torch.promote_types(self._compute, self._published))

    def _on_device(self, module: nn.Module, source: Source, model: ModelConfig) -> LogprobModel:
        """Shard an empty model, then read this rank's shards."""
        if self._compute == COMPUTE["cuda"]:  # also on a CPU that computes as a GPU does
            use_gpu_kernels(module)
        sharded = LogprobModel(module, self.ranks, self._compute, Tower(module, model, self._media, self.ranks))
        if not self.ranks.gpu:
            communicate_in_place(sharded)
        tensors = [*module.named_parameters(), *module.named_buffers(), *sharded.tower.replicas.shards.items()]
        fill(tensors, source, self.ranks.device)
        return sharded

    def _load_reference(self) -> LogprobModel:
        module, source = self._load()
        reference = self._on_device(module.requires_grad_(False), source, self._model)
        self._speed_up(reference.model)
        return reference

    def _load_teacher(self, teacher: ModelConfig) -> LogprobModel:
        """It is never published, so it is rounded only as far as this device computes."""
        rounding = "float32" if self._compute == torch.float32 else "bfloat16"
        options = teacher.processor_kwargs or self._model.processor_kwargs  # an image must give the student's tokens
        teacher = replace(teacher, lora=LoraConfig(), train_vision=False, processor_kwargs=options)
        with as_teacher():
            module, source = load_empty(teacher, rounding, self._compute)
            model = self._on_device(module.requires_grad_(False), source, teacher)
        Probe(model).run()
        self._speed_up(module)
        return model

    def _speed_up(self, module: nn.Module) -> None:
        if not self.ranks.sharded and self._compute == torch.float32:
            accumulate_in_place(module)


@contextmanager
def as_teacher() -> Iterator[None]:
    """Errors about a model name the teacher's keys, and say that they are the teacher's."""
    try:
        yield
    except ModelError as error:
        message = re.sub(r"\bmodel\.(?=name|revision|trust_)", "teacher.", str(error))
        raise ModelError(message if "teacher." in message else f"teacher: {message}") from error

"""Our worker extension, with switches that make vLLM misbehave. Only vLLM's workers import this."""

import torch

from offbeat.rollout.vllm_engine.extension import WorkerExtension
from tests.rollout import vllm_experts

vllm_experts.install()


class FaultyExtension(WorkerExtension):
    def ignore_updates(self):
        """The last rank acknowledges weights and adapters, and keeps what it has."""
        if self.rank == self.parallel_config.world_size - 1:
            self.get_model().load_weights = lambda weights: {name for name, _ in weights}
            self.add_lora = lambda request: True

    def misplace_updates(self):
        """The last rank writes every value one element too far."""
        if self.rank == self.parallel_config.world_size - 1:
            load = self.get_model().load_weights
            self.get_model().load_weights = lambda weights: load((name, torch.roll(w, 1)) for name, w in weights)

    def reorder_experts(self):
        """Swap each expert's gate and up, as FlashInfer's CUTLASS kernels do."""
        for name, parameter in self.get_model().named_parameters():
            if name.endswith("w13_weight"):
                parameter.data = parameter.data.roll(parameter.shape[1] // 2, 1)

    def count_shards(self):
        return {name: len(shards) for name, shards in self.offbeat_shards.items()}

"""Moves a network from float, through recording, to quantized training."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from trtamp.errors import InputError
from trtamp.qat.network import Network, State


class Scheduler:
    """Call `step` at the start of each iteration of your own loop."""

    def __init__(self, network: Network, *optimizers: torch.optim.Optimizer) -> None:
        config = network.blueprint.config
        if config.post_training:
            raise InputError("A network that starts from the post-training result is quantized already. Just train it.")
        self._recording, self._training = config.niter_to_recording, config.niter_to_training or 0
        if not 0 <= self._recording < self._training:
            raise InputError(
                f"niter_to_recording is {self._recording} and niter_to_training is {config.niter_to_training}. Give "
                "0 <= niter_to_recording < niter_to_training, about an epoch apart."
            )
        self.network, self.optimizers, self.iteration = network, list(dict.fromkeys(optimizers)), 0

    def step(self) -> State:
        network = self.network
        if self.iteration == self._recording:
            network.enter(State.RECORDING)
            self._hand_over_scales()
        elif self.iteration == self._training:
            network.enter(State.TRAINING)
            for group in (each for optimizer in self.optimizers for each in optimizer.param_groups):
                group["lr"] = group["lr"] * network.blueprint.config.learning_rate_scale
        self.iteration += 1
        return network.state

    def state_dict(self) -> dict[str, int]:
        return {"iteration": self.iteration}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The network's own state is in its `state_dict`."""
        self.iteration = state["iteration"]

    def _hand_over_scales(self) -> None:
        known = {each for optimizer in self.optimizers for group in optimizer.param_groups for each in group["params"]}
        new = [each for each in self.network.quantizers.parameters() if each.requires_grad and each not in known]
        if new and self.optimizers:
            self.optimizers[0].add_param_group({"params": new})

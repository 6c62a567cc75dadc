"""The DQN workload's agent. Only this module imports PyTorch."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import huber
from torch import nn

from pertools.schemes import LearnerLoss

# From this side up, an image gets the strided layers of Mnih et al. (2015).
LARGE_IMAGE = 36
ERROR_CHUNK = 512


class QNetwork(nn.Module):
    """An MLP, behind convolutions for an image, whose channels are its shorter end axis."""

    def __init__(self, space: Any, actions: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        shape = space.shape
        self.is_image = len(shape) == 3
        self.channels_last = self.is_image and shape[2] <= shape[0]
        self.is_bytes = space.dtype == np.uint8 and np.max(space.high) == 255
        self.convolutions = nn.ModuleList()
        if self.is_image:
            channels, *sides = (shape[2], *shape[:2]) if self.channels_last else shape
            large = min(sides) >= LARGE_IMAGE
            plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, min(3, *sides), 1)]
            for filters, kernel, stride in plan:
                self.convolutions.append(nn.Conv2d(channels, filters, kernel, stride))
                channels = filters
                sides = [(side - kernel) // stride + 1 for side in sides]
            shape = (channels, *sides)
        widths = (int(np.prod(shape)), *hidden, actions)
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, observations: NDArray[Any]) -> torch.Tensor:
        x = torch.from_numpy(np.asarray(observations, dtype=np.float32))
        if self.is_bytes:
            x = x / 255
        if self.is_image:
            x = x.permute(0, 3, 1, 2) if self.channels_last else x
            for convolution in self.convolutions:
                x = convolution(x).relu_()
            x = x.permute(0, 2, 3, 1).flatten(1)
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu_()
        return last(x)


class DQNAgent:
    """The settings are the `DQN` workload's, and `loss` is what the scheme asks for."""

    def __init__(
        self, space: Any, actions: int, settings: dict[str, Any], loss: LearnerLoss, seed: int
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.online = QNetwork(space, int(actions), settings["hidden"])
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        parameters = self.online.parameters()
        step_size = settings["step_size"]
        decay = settings["optimizer_decay"]
        eps = settings["optimizer_eps"]
        self.optimizer = (
            torch.optim.Adam(parameters, step_size, (0.9, decay or 0.999), eps, fused=True)
            if settings["optimizer"] == "adam"
            else torch.optim.RMSprop(parameters, step_size, decay or 0.95, eps, centered=True)
        )
        self.settings = settings
        self.kappa = loss.kappa or 1.0
        self.reducible = loss.reducible

    def act(self, observation: NDArray[Any]) -> int:
        with torch.no_grad():
            return int(self.online.forward(observation[None]).numpy().argmax())

    def learn(self, data: dict[str, NDArray[Any]], weights: NDArray[np.float32]) -> NDArray[Any]:
        """One gradient step. Returns the unweighted errors from before it."""
        targets = self._targets(data)
        q = self.online.forward(data["obs"])
        td_errors = targets - _taken(q, data["action"])
        errors = self._priority_errors(data, targets, td_errors)
        # The gradient of mean(weight · Huber(δ)) at the output, which spares autograd four nodes.
        gradient = np.zeros(q.shape, dtype=np.float32)
        slopes = td_errors.clip(-self.kappa, self.kappa)
        gradient[np.arange(len(q)), data["action"]] = -weights * slopes / len(q)
        self.optimizer.zero_grad()
        q.backward(torch.from_numpy(gradient))
        self.optimizer.step()
        return errors

    def errors(self, data: dict[str, NDArray[Any]]) -> NDArray[Any]:
        """What `learn` would return for these items now, without learning."""
        parts = []
        for first in range(0, len(data["action"]), ERROR_CHUNK):
            part = {name: column[first : first + ERROR_CHUNK] for name, column in data.items()}
            targets = self._targets(part)
            with torch.no_grad():
                td_errors = targets - _taken(self.online.forward(part["obs"]), part["action"])
            parts.append(self._priority_errors(part, targets, td_errors))
        return np.concatenate(parts)

    def sync_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    def _targets(self, data: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        next_obs = np.asarray(data["next_obs"], dtype=np.float32)
        with torch.no_grad():
            later = self.target.forward(next_obs)
            chooser = self.online.forward(next_obs) if self.settings["double"] else later
            value = _taken(later, chooser.numpy().argmax(axis=1))
        # A truncated episode would have gone on, so only termination stops the bootstrap.
        return data["reward"] + self.settings["discount"] * value * ~data["terminated"]

    def _priority_errors(
        self, data: dict[str, NDArray[Any]], targets: NDArray[Any], td_errors: NDArray[Any]
    ) -> NDArray[Any]:
        if self.reducible:
            lagging = targets - _taken(self.target.forward(data["obs"]), data["action"])
            return huber(self.kappa, td_errors) - huber(self.kappa, lagging)
        return huber(self.kappa, td_errors) if self.settings["priority"] == "loss" else td_errors


def _taken(q: torch.Tensor, actions: NDArray[Any]) -> NDArray[np.float32]:
    return q.detach().numpy()[np.arange(len(actions)), actions]

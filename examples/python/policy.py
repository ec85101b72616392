"""Train a recurrent policy by policy gradients, on a task that needs memory.

Many environments run side by side, and their episodes end at different steps. `resets` clears the
state at each new episode: while acting step by step, and again when a rollout is replayed in one
call for its gradient.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from arguments import default_device, positive, usable_device
from torchqrnn_cpp import QuasiGRU

DOORS, SHORTEST, LONGEST = 4, 3, 12
ENVIRONMENTS, ROLLOUT_STEPS = 64, 32


class Corridors:
    """The first step of an episode shows a door's number. Opening that door at the last pays 1.

    No other step shows it, so a policy without memory can expect 1 / DOORS at best.
    """

    def __init__(self, device: torch.device) -> None:
        self.door = self.steps_left = torch.zeros(ENVIRONMENTS, dtype=torch.long, device=device)
        self.step(self.door)

    def observe(self) -> Tensor:
        sign = nn.functional.one_hot(self.door, DOORS) * self.is_new[:, None]
        return torch.cat([sign, (self.steps_left == 0)[:, None]], 1).float()

    def step(self, actions: Tensor) -> Tensor:
        """Return the rewards, and start a new episode wherever one has ended."""
        self.is_new = self.steps_left == 0
        rewards = (self.is_new & (actions == self.door)).float()
        lengths = torch.randint_like(self.door, SHORTEST, LONGEST + 1)
        self.door = torch.randint_like(self.door, DOORS).where(self.is_new, self.door)
        self.steps_left = lengths.where(self.is_new, self.steps_left) - 1
        return rewards


class Policy(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.memory = QuasiGRU(DOORS + 1, size)
        self.actor = nn.Linear(size, DOORS)

    def forward(
        self, observations: Tensor, state: Tensor | None, resets: Tensor
    ) -> tuple[Categorical, Tensor | None]:
        features, state = self.memory(observations, state, resets=resets)
        return Categorical(logits=self.actor(features)), state


class Rollout(NamedTuple):
    """Each part has time first."""

    observations: Tensor
    resets: Tensor
    actions: Tensor
    rewards: Tensor
    ends: Tensor


@torch.no_grad()
def act(
    policy: Policy, corridors: Corridors, state: Tensor | None, forgetful: bool
) -> tuple[Rollout, Tensor | None]:
    steps = []
    for _ in range(ROLLOUT_STEPS):
        observations, resets = corridors.observe(), corridors.is_new | forgetful
        choices, state = policy(observations[None], state, resets[None])
        actions = choices.sample()[0]
        rewards = corridors.step(actions)
        steps.append((observations, resets, actions, rewards, corridors.is_new))
    return Rollout(*map(torch.stack, zip(*steps, strict=True))), state


def train(arguments: argparse.Namespace) -> None:
    torch.manual_seed(arguments.seed)
    policy, corridors = Policy(arguments.size).to(arguments.device), Corridors(arguments.device)
    optimizer = torch.optim.Adam(policy.parameters(), 0.02)
    print(f"without memory, the best expected return is {1 / DOORS:.2f}")
    state = None
    for update in range(1, arguments.updates + 1):
        rollout, next_state = act(policy, corridors, state, arguments.memoryless)
        choices, _ = policy(rollout.observations, state, rollout.resets)
        # Only an episode's last action counts.
        returns = rollout.rewards[rollout.ends]
        likelihoods = choices.log_prob(rollout.actions)[rollout.ends]
        optimizer.zero_grad()
        (likelihoods * (returns.mean() - returns)).mean().backward()
        optimizer.step()
        state = next_state
        if update == 1 or update % 20 == 0 or update == arguments.updates:
            print(f"update {update:4}  return {returns.mean():.2f} over {len(returns)} episodes")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--updates", type=positive, default=200, help="rollouts to learn from")
    add("--size", type=positive, default=32, help="of the recurrent layer")
    add("--memoryless", action="store_true", help="reset at every step, for comparison")
    add("--device", type=usable_device, default=default_device(), help="cpu or cuda")
    add("--seed", type=int, default=0, help="of all random draws")
    return parser.parse_args()


if __name__ == "__main__":
    train(parse_arguments())

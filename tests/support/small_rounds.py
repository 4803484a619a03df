"""Small rounds for the engine's tests."""

import torch

from fedsafe_plugins import ClientUpdate, Guard

ZERO = {"w": torch.zeros(1)}


def one_value(client_id, value, count=10, **more):
    return ClientUpdate(client_id, {"w": torch.tensor([float(value)])}, count, **more)


def five(e=100):
    """Clients a to e with the models 1, 2, 4, 7 and 100."""
    return [one_value(id_, value) for id_, value in zip("abcde", (1, 2, 4, 7, e), strict=True)]


def judge(config, replies, global_state=ZERO):
    return Guard.from_config(config).run_round(global_state, replies)


def random_round(n, shapes=((5, 7), (7,), (3, 5), ()), dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def draw():
        return {
            f"t{i}": torch.randn(s, generator=generator).to(dtype) for i, s in enumerate(shapes)
        }

    return draw(), [ClientUpdate(f"c{i:02}", draw(), 10 + i) for i in range(n)]


def dense_changes(global_state, updates):
    def flat(state):
        return torch.cat([state[key].double().flatten() for key in global_state])

    return torch.stack([flat(update.state) - flat(global_state) for update in updates])

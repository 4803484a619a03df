"""Whatever one client sends beside the model, the toolkit can sum what it is handed."""

import math
import random

import pytest
import torch

from fedsafe_plugins import Host
from fedsafe_plugins.hosting.replies import Reply
from fedsafe_plugins.hosting.session import Session

SPOILERS = [
    *(lambda x, v=v: {"w": torch.full_like(x, v)} for v in (math.nan, math.inf, 3e38, -1e12)),
    lambda x: {"w": x[:-1]},
    lambda x: {"w": x.long()},
    lambda x: {"w": x.to_sparse()},
    lambda x: {"w": x, "more": x},
    lambda x: {"w": "text"},
    lambda x: {},
    lambda x: None,
]


@pytest.mark.parametrize("defenses", [[], ["auto"]], ids=str)
@pytest.mark.parametrize("clients", range(2, 17))
def test_bad_side_state_costs_only_its_sender(clients, defenses):
    draw, state = random.Random(clients), {"w": torch.ones(32)}
    generator = torch.Generator().manual_seed(clients)
    session = Session(defenses, Host("Toy", own_rule=True))
    session.start(state)
    for spoil in draw.sample(SPOILERS, len(SPOILERS)):
        hostile, handed = draw.randrange(clients), []
        steps = 0.1 + 0.01 * torch.randn(clients, 32, generator=generator)
        replies = [
            Reply(
                str(i),
                {"w": state["w"] + step},
                10,
                side_state={"variate": spoil(step) if i == hostile else {"w": step}},
            )
            for i, step in enumerate(steps)
        ]
        session.broadcast(state)
        assert session.aggregate(replies, lambda x, to=handed: to.append(x) or state).applied
        [handover] = handed
        assert handover.outcome.flagged == [str(hostile)]
        total = sum(reply.side_state["variate"]["w"] for reply in handover.replies)
        torch.testing.assert_close(total, steps.sum(dim=0) - steps[hostile])

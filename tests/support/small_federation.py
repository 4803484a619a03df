"""A seeded federation that really trains a classifier with BatchNorm, in a few milliseconds."""

import copy

import torch
from torch import nn

from fedsafe_plugins import ClientUpdate, Guard, Host, Training, answer_question, record_evidence
from fedsafe_plugins.loading.entry_points import installed_names
from recorded_rounds import copy_state

ROUNDS = 4


class Federation:
    def __init__(self, clients, seed=0):
        self.ids = [f"c{i:02}" for i in range(clients)]
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            layers = nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3)
            self.model, labels = nn.Sequential(*layers), torch.arange(60) % 3
            self.data = {
                id_: (torch.randn(60, 6) + 2 * torch.eye(6)[labels], labels)
                for id_ in ["server", *self.ids]
            }
        self.start = self.sent = copy_state(self.model)

    def guard(self, defenses, **settings):
        options = {"fltrust": {"train": self.server_training}}
        options["validation-gate"] = {"evaluate": self.loss}
        options["backdoor-indicator"] = {"size": 30, "steps": 3, "learning_rate": 0.1}
        if "backdoor-indicator" in defenses:
            settings["server"] = {"model": copy.deepcopy(self.model), "data": [self.data["server"]]}
        listed = [{"name": x, **options.get(x, {})} if isinstance(x, str) else x for x in defenses]
        guard = Guard.from_config({"defenses": listed, **settings})
        guard.attach(Host(ask_clients=self._ask))
        return guard

    def replies(self, guard, state):
        self.sent, instructions = state, guard.instructions(state)
        return [self._train(id_, state, instructions) for id_ in self.ids]

    def run(self, guard, tamper=lambda number, state, replies: replies):
        state, outcomes = guard.initial_state(self.start), []
        for number in range(1, ROUNDS + 1):
            replies = tamper(number, state, self.replies(guard, state))
            outcomes.append(guard.run_round(state, replies))
            state = outcomes[-1].state
        return outcomes

    def server_training(self, state):
        return self._train("server", state, {}).state

    def loss(self, state):
        self.model.load_state_dict(state)
        inputs, labels = self.data["server"]
        return nn.functional.cross_entropy(self.model.eval()(inputs), labels).item()

    def _training(self, id_, state):
        self.model.load_state_dict(state)
        return Training(self.model.train(), [self.data[id_]])

    def _train(self, id_, state, instructions):
        inputs, labels = self.data[id_]
        with record_evidence(instructions, self._training(id_, state)) as evidence:
            loss = nn.functional.cross_entropy(self.model.train()(inputs), labels)
            parameters = list(self.model.parameters())
            for x, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                x.data -= 0.3 * gradient
        return ClientUpdate(id_, copy_state(self.model), 60, evidence)

    def _ask(self, questions):
        return {
            id_: answer_question(question, self._training(id_, self.sent))
            for id_, question in questions.items()
        }


# These two read LoRA adapters, and are tested in promises/test_lora_defenses.py.
_FOR_LORA = {"live-probe", "safe-fedllm"}
STACKS = {
    "screening": [],
    **{name: [name] for name in installed_names() if name not in _FOR_LORA},
    "fedrace-paper": [{"name": "fedrace", "rule": "paper"}],
    **{
        stack: stack.split(",")
        for stack in (
            "validation-gate,auto",
            "foolsgold,norm-clip,median",
            "multi-krum,norm-clip",
            "nnm,median",
        )
    },
}


def fewest_clients(stack):
    """The smallest round that isn't a fault of the setup, and at least two."""
    plugins = Federation(0).guard(STACKS[stack]).defenses.values()
    return max([2, *(plugin.needs.clients for plugin in plugins)])

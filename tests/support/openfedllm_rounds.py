"""OpenFedLLM's server step without any training, and plugins whose verdicts are given."""

from copy import deepcopy
from types import SimpleNamespace

from fedsafe_plugins import Plugin, Score, SkipRound, hookimpl

ADAPTIVE = ["fedadagrad", "fedyogi", "fedadam"]
ALGORITHMS = ["fedavg", "fedprox", "fedavgm", "scaffold", *ADAPTIVE]


class Given(Plugin):
    """Fixed weights by client id, and fixed rounds to skip."""

    weights: dict[int, float] = {}  # noqa: RUF012
    skip: tuple[int, ...] = ()

    @hookimpl
    def score_clients(self, round, changes):
        if round.number in self.skip:
            raise SkipRound("as given")
        return {id_: Score(self.weights.get(int(id_), 1.0)) for id_ in changes.ids}


class ServerLoop:
    """The server's variables in main_sft.py."""

    def __init__(self, toolkit, algorithm, start, counts):
        self.toolkit, self.counts, self.round = toolkit, list(counts), 0
        self.args = SimpleNamespace(
            fed_alg=algorithm,
            num_clients=len(counts),
            sample_clients=len(counts),
            fedopt_tau=1e-3,
            fedopt_eta=1e-2,
            fedopt_beta1=0.9,
            fedopt_beta2=0.99,
        )
        self.state = deepcopy(dict(start))
        self.moments = toolkit.get_proxy_dict(self.args, self.state)
        self.shared, self.variates, self.deltas = toolkit.get_auxiliary_dict(self.args, self.state)

    def step(self, states, clients=None):
        clients = list(range(len(states))) if clients is None else clients
        self.state, self.shared = self.toolkit.global_aggregate(
            *(self.args, self.state, states, self.counts, clients, self.round, *self.moments),
            auxiliary_info=(self.shared, self.deltas),
        )
        self.round += 1
        return self.state

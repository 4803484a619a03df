"""Every installed defense gives the bare engine's verdicts and model inside OpenFedLLM."""

import pytest

from fedsafe_openfedllm import install
from fedsafe_plugins import ConfigError
from openfedllm_rounds import ServerLoop
from recorded_rounds import CASES, copy_state, holding

# Both need a classifier.
REFUSED = {"fedrace-paper": "needs evidence", "flshield": "needs a second exchange"}
# No class representations come here, and without them `fedrace` is `auto`.
COMPARED = [name for name in CASES if name not in {*REFUSED, "fedrace"}]


def play(toolkit, case, folder):
    slots = range(len(case.counts))
    with install(case.config(folder)):
        server = ServerLoop(toolkit, "fedavg", copy_state(case.model()), case.counts)
        for round in range(case.rounds):
            server.step([case.train(holding(server.state), round, slot) for slot in slots])
    case.check(folder, server.state, slots)


@pytest.mark.parametrize("name", COMPARED)
def test_same_verdicts_and_model_as_the_bare_engine(toolkit, name, tmp_path):
    play(toolkit, CASES[name], tmp_path)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused(toolkit, name, tmp_path):
    with pytest.raises(ConfigError, match=REFUSED[name]):
        play(toolkit, CASES[name], tmp_path)

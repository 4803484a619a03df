"""Every installed defense gives the bare engine's verdicts and model inside FedML."""

import pytest

from fedml_runs import client_id
from fedml_tasks import Recorded
from fedsafe_plugins import ConfigError
from recorded_rounds import CASES


# FedML's MPI simulation never ends a run of one round.
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("sp", "mpi", "silo")
        for name, case in CASES.items()
        if kind != "mpi" or case.rounds > 1
    ],
)
def test_same_verdicts_and_model_as_the_bare_engine(run, kind, name, tmp_path):
    case = CASES[name]
    if case.needs(tmp_path).exchange and kind != "sp":
        with pytest.raises(ConfigError, match="needs a second exchange"):
            run("lone-server", Recorded(case), case.config(tmp_path))
        return
    state = run(kind, Recorded(case), case.config(tmp_path))
    case.check(tmp_path, state, [client_id(kind, slot) for slot in range(len(case.counts))])

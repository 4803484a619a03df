import torch

from fedsafe_plugins import ClientUpdate, Guard
from fedsafe_plugins.testing import parametrize_with_checks


@parametrize_with_checks(["norm-fence", {"name": "norm-fence", "ratio": 1.01}])
def test_conformance(check):
    check()


def test_a_long_change_costs_three_rounds():
    guard = Guard.from_config("norm-fence")

    def flagged(*values):
        updates = [ClientUpdate(str(i), {"w": torch.tensor([x])}, 10) for i, x in enumerate(values)]
        return guard.run_round({"w": torch.zeros(1)}, updates).flagged

    assert flagged(1.0, 2.0, 100.0) == ["2"]
    assert [flagged(1.0, 2.0, 3.0) for _ in range(3)] == [["2"], ["2"], []]

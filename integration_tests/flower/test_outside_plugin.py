"""The example plugin, installed with pip, works in Flower with no change to this project."""

import numpy as np

from fedsafe_flower import defend
from flower_apis import APIS, Node
from outside_plugin import install_example


def test_it_fences_off_the_outlier(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_example(tmp_path))
    start = [np.zeros(1, np.float32)]
    clients = {
        value: Node(tamper=lambda _, value=value: [np.float32([value])], count=10)
        for value in (1, 2, 4, 7, 100)
    }
    for api in APIS.values():
        strategy = defend(api.strategy(start=start), "norm-fence")
        assert api.run(strategy, clients, start, rounds=1).arrays == [3.5]

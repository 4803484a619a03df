"""The example plugin, installed with pip, works in FedML with no change to this project."""

import sys

from fedml_tasks import OneValue
from outside_plugin import install_example


def test_it_fences_off_the_outlier(run, tmp_path):
    installed = {"sys.path": [str(install_example(tmp_path)), *sys.path]}
    task = OneValue(((1, 2, 4, 7, 100), (5, 5, 5, 5, 4)))
    for kind in ("sp", "mpi", "silo"):
        # In round 2 the last client behaves, and is still out.
        assert run(kind, task, "norm-fence", patches=installed)["weight"] == 5

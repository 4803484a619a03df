"""Running an app's own ServerApp and ClientApp in one process."""

import pkgutil
import random
import sys
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import local_data
import numpy as np
import pytest
import yaml
from flwr.app import Array, Context, RecordDict
from flwr.common.config import flatten_dict
from results import Results
from transformers import set_seed

from fedsafe_flower import serverapp
from fedsafe_plugins.config.files import parse_file
from flower_local import LocalGrid, context_of

UNGUARDED = "unguarded"
BOOST = 4


@dataclass
class Run(Results):
    replies: list

    def accuracy(self, nodes):
        """The mean of what these nodes reported in their last evaluation."""
        last = {}
        for reply in self.replies:
            records = {**reply.content.metric_records, **reply.content.config_records}
            for record in records.values() if reply.metadata.message_type == "evaluate" else ():
                for key in record.keys() & {"accuracy", "eval_acc"}:
                    last[reply.metadata.src_node_id] = record[key]
        return float(np.mean([last[node] for node in nodes]))


class App:
    """`settings` replace values of the app's run config. Nodes count from 1."""

    def __init__(self, folder, scratch, settings, nodes=8):
        declared = parse_file(folder / "pyproject.toml")["tool"]["flwr"]["app"]
        self.components = declared["components"]
        self.run_config = flatten_dict(declared["config"]) | settings
        self.server = pkgutil.resolve_name(self.components["serverapp"])
        self.client = pkgutil.resolve_name(self.components["clientapp"])
        self.nodes = range(1, nodes + 1)
        self._scratch = scratch

    def edit_client(self, old, new):
        """Change the first such text in the ClientApp's source, as its author would."""
        module, _, name = self.components["clientapp"].partition(":")
        source = Path(sys.modules[module].__file__).read_text()
        assert old in source
        namespace = {"__name__": module}
        exec("import fedsafe_flower\n" + source.replace(old, new, 1), namespace)
        self.client = namespace[name]

    def four_ways(self, config, **attack):
        """Unguarded and guarded with honest nodes, then the same under attack."""
        return [self.run(each, **how) for how in ({}, attack) for each in (UNGUARDED, config)]

    def run(self, config=UNGUARDED, reversing=(), poisoned=()):
        """`reversing` nodes send their change backwards and boosted. `poisoned` have bad data."""
        folder = Path(mkdtemp(dir=self._scratch))
        server, run_config = self.server, dict(self.run_config)
        if config != UNGUARDED:
            (folder / "guard.yaml").write_text(yaml.safe_dump({**config, "output_dir": "log"}))
            server = serverapp.app
            run_config["fedsafe"] = str(folder / "guard.yaml")
            run_config["fedsafe-serverapp"] = self.components["serverapp"]
        grid = LocalGrid(dict.fromkeys(self.nodes, self._node(reversing)))
        for node in self.nodes:
            place = {"partition-id": node - 1, "num-partitions": len(self.nodes)}
            grid.contexts[node] = Context(1, node, place, RecordDict(), run_config)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(local_data, "poisoned", {node - 1 for node in poisoned})
            self._forget_earlier_runs(patch)
            set_seed(0)
            server(grid, context_of(0, run_config))
        assert not [reply.error.reason for reply in grid.received if reply.has_error()]
        return Run(folder, grid.received)

    def _node(self, reversing):
        # The older API calls its clients from threads, and they share the random generators.
        turn, calls = threading.Lock(), Counter()

        def handle(msg, context):
            start = [x for record in msg.content.array_records.values() for x in record.values()]
            with turn:
                calls[context.node_id] += 1
                sampling = random.getstate()
                set_seed(1000 * context.node_id + calls[context.node_id])
                reply = self.client(msg, context)
                random.setstate(sampling)
            for record in reply.content.array_records.values():
                for key, old in zip(list(record), start, strict=False):
                    if context.node_id in reversing:
                        record[key] = _reversed(_numpy(old), _numpy(record[key]))
            return reply

        return handle

    def _forget_earlier_runs(self, patch):
        package = self.components["serverapp"].partition(".")[0]
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{package}."):
                for cached in vars(module).keys() & {"fds", "FDS"}:
                    patch.setattr(module, cached, None)
                for file in vars(module).keys() & {"RESULTS_FILE"}:
                    patch.setattr(module, file, getattr(module, file))


def _numpy(array):
    return Array("", (), "numpy.ndarray", array.data).numpy()


def _reversed(old, new):
    return Array(np.asarray(old - BOOST * (new - old) if new.dtype.kind == "f" else new, new.dtype))

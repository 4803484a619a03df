"""FedRACE's two rules, through the Flower adapter, in the paper's setting under IPMA.

python benchmarks/fedrace_flower.py FEATURES.npz
"""

import argparse
import logging
from pathlib import Path

from fedsafe_plugins.lab.attacks.untargeted import InnerProduct
from fedsafe_plugins.lab.offline import flower_offline
from fedsafe_plugins.lab.setting import Setting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", help="an .npz file of train_x, train_y, test_x and test_y")
    parser.add_argument("--seeds", type=int, nargs="+", default=[21])
    arguments = parser.parse_args()
    setting = Setting(data=arguments.features)
    logging.getLogger("fedsafe").setLevel(logging.ERROR)
    with flower_offline():
        from fedsafe_plugins.lab.flower_run import Scenario, run_on_flower

        scenarios = {}
        for seed in arguments.seeds:
            scenarios[f"seed {seed}, no defense"] = Scenario(seed=seed)
            scenarios[f"seed {seed}, attackers removed"] = Scenario(
                attackers_removed=True, seed=seed
            )
            paper = {"name": "fedrace", "rule": "paper"}
            scenarios[f"seed {seed}, fedrace (paper)"] = Scenario(paper, seed=seed)
            scenarios[f"seed {seed}, fedrace"] = Scenario("fedrace", seed=seed)
        results = run_on_flower(setting, InnerProduct(), scenarios, Path.cwd(), lambda *_: None)
    for name, result in results.items():
        flagged = [client < setting.attackers for round in result.flagged for client in round]
        print(
            f"{name:30} accuracy {result.accuracies[-1]:.1%}   replies flagged: "
            f"{flagged.count(True)} of attackers, {flagged.count(False)} honest"
        )


if __name__ == "__main__":
    main()

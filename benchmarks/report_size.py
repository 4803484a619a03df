"""Time and size of `fedsafe report` on synthetic logs, and of its page in Chromium.

python benchmarks/report_size.py
python benchmarks/report_size.py --picture docs/report.png    # the page of a real run
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "report"))
from report_support import launch_chromium, open_page, record, verdict

# Clients, rounds, and replies a round.
SHAPES = [(10, 100, 10), (1_000, 1_000, 1_000), (100_000, 5_000, 20)]
REPEATS = 3


def write_log(folder, clients, rounds, per_round):
    """Flower-like ids in turn. A tenth attack, and every score, share and reason is random."""
    rng = random.Random(0)
    ids = [str(rng.getrandbits(63)) for _ in range(clients)]
    with (folder / "rounds.jsonl").open("w") as file:
        for number in range(rounds):
            verdicts = {}
            for turn in range(number * per_round, (number + 1) * per_round):
                value = abs(rng.gauss(6 if turn % clients % 10 == 0 else 0, 1))
                weight = min(1.0, max(0.0, 3.5 - value))
                verdicts[ids[turn % clients]] = verdict(
                    weight,
                    share=weight * rng.uniform(0.5, 1.5) / per_round,
                    reasons=[f"auto: its change is {value:.2f} times the usual"] * (weight < 1),
                    scores={"auto": {"weight": weight, "value": value, "threshold": 3.0}},
                )
            line = record(number + 1, verdicts, seconds=rng.uniform(0.04, 0.06))
            file.write(json.dumps(line) + "\n")


def timed(action, *arguments, **options):
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


def choose(page, place):
    entry = page.locator("#list button").nth(place)
    id_ = entry.locator(".id").get_attribute("title")
    entry.dispatch_event("click")
    page.wait_for_function("id => byId('client-id').textContent === id", arg=id_)


def measure(browser, folder):
    command = [sys.executable, "-m", "fedsafe_plugins.cli", "report", str(folder)]
    writing = timed(subprocess.run, command, check=True, capture_output=True)
    with browser.new_page() as page:
        return writing, timed(open_page, page, folder / "report.html"), timed(choose, page, 5)


def print_table(browser, folder):
    print("| Clients | Rounds | Replies a round | Log | Page | Command | Load | Choose a client |")
    print("| ---: " * 8 + "|")
    for shape in SHAPES:
        write_log(folder, *shape)
        runs = [measure(browser, folder) for _ in range(REPEATS)]
        sizes = [(folder / file).stat().st_size for file in ("rounds.jsonl", "report.html")]
        cells = [f"{number:,}" for number in shape] + [f"{size / 1e6:.1f} MB" for size in sizes]
        cells += [f"{statistics.median(times):.2f} s" for times in zip(*runs, strict=True)]
        print(f"| {' | '.join(cells)} |", flush=True)


def take_picture(browser, folder, path):
    """The demo's federation, whose clients 0 to 2 turn on it in round 4."""
    from fedsafe_plugins import Guard
    from fedsafe_plugins.audit.report import write_page
    from fedsafe_plugins.lab.attacks.untargeted import InnerProduct
    from fedsafe_plugins.lab.federation import Federation
    from fedsafe_plugins.lab.setting import Setting
    from fedsafe_plugins.lab.simulation import simulate
    from fedsafe_plugins.lab.tasks import load_task

    setting = Setting(
        model="mlp",
        width=64,
        clients=12,
        per_round=12,
        attackers=3,
        rounds=12,
        batch_size=16,
        learning_rate=0.1,
    )
    federation = Federation(setting, load_task(setting.source, folder), seed=0)
    guard = Guard.from_config({"output_dir": folder / "digits"})
    list(simulate(federation, guard, InnerProduct(start=4)))
    with browser.new_page(viewport={"width": 1240, "height": 900}) as page:
        open_page(page, write_page(folder / "digits"))
        bottom = page.locator(".pair").bounding_box()["y"]
        clip = {"x": 0, "y": 0, "width": 1240, "height": bottom}
        page.screenshot(path=path, full_page=True, clip=clip)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path)
    picture = parser.parse_args().picture
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = launch_chromium(playwright, shutil.which("chromium"))
        if picture:
            take_picture(browser, Path(folder), picture)
        else:
            print_table(browser, Path(folder))


if __name__ == "__main__":
    main()

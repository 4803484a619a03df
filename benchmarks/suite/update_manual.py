"""Make the manual's tables and picture from results.csv, which lies beside this script."""

import re
from pathlib import Path

from fedsafe_plugins.lab.display import NO_DEFENSE, markdown_table
from fedsafe_plugins.lab.suite.results import read_results
from fedsafe_plugins.lab.suite.summary import figures, markdown, plot, rank

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).with_name("results.csv")
HEADLINES = {
    "Mean damage over all cells": "Mean damage",
    "No attack: an honest site's loss, mean": "Honest: mean",
    "No attack: an honest site's loss, worst": "Honest: worst",
    "Untargeted and label attacks, mean": "Untargeted and label: mean",
    "Untargeted and label attacks, worst": "Untargeted and label: worst",
    "Backdoors, mean": "Backdoor: mean",
    "Backdoors, worst": "Backdoor: worst",
    "Honest replies flagged, mean, in percent": "False alarms: mean",
    "The same for the worst client": "False alarms: worst client",
}


def headline(ranking):
    """No defense, ours, and the best baselines with and without the server's examples."""
    baselines = [label for label in ranking if label not in (NO_DEFENSE, "auto", "fedrace")]
    best = [
        next(x for x in baselines if ranking[x][0].server == server) for server in (False, True)
    ]
    lines = {label: figures(ranking[label]) for label in (NO_DEFENSE, "auto", *best)}
    rows = [
        [name, *(f"{line[key]:.1f}" for line in lines.values())] for name, key in HEADLINES.items()
    ]
    return markdown_table(["", *lines], rows)


def breakdown(ranking, column):
    """Mean damage for each family or attack: with no defense, ours, and the two best baselines."""
    labels = [NO_DEFENSE, "auto", *[x for x in ranking if x not in ("auto", "fedrace")][:2]]
    rows = []
    for name in sorted({getattr(result, column) for result in ranking["auto"]}, key=str.lower):
        own = [[x for x in ranking[label] if getattr(x, column) == name] for label in labels]
        rows.append([name, str(len(own[0])), *(f"{figures(x)['Mean damage']:.1f}" for x in own)])
    return markdown_table([column.capitalize(), "Cells", *labels], rows)


def curve(ranking):
    """`auto` on the same cells at each threshold, from thresholds.csv and at its default."""
    others = rank(read_results(RESULTS.with_name("thresholds.csv")), "reporting")
    by_threshold = {float(re.search(r"[\d.]+", x)[0]): own for x, own in others.items()}
    lines = {x: figures(own) for x, own in sorted((by_threshold | {1.0: ranking["auto"]}).items())}
    rows = [[str(x), *(f"{figure:.1f}" for figure in line.values())] for x, line in lines.items()]
    return markdown_table(["Threshold", *lines[1.0]], rows)


def gain(ranking):
    """Mean damage in each family, without and with class representations."""
    rows = []
    for name in sorted({result.family for result in ranking["auto"]}):
        own = [[x for x in ranking[label] if x.family == name] for label in ("auto", "fedrace")]
        rows.append([name, *(f"{figures(x)['Mean damage']:.1f}" for x in own)])
    return markdown_table(["Family", "auto", "fedrace"], rows)


def pages():
    """Each page's text, with what stands between <!-- NAME --> and <!-- end --> made anew."""
    results = read_results(RESULTS)
    reporting, tuning = (rank(results, half) for half in ("reporting", "tuning"))
    parts = {
        "headline": headline(reporting),
        "reporting": markdown(reporting),
        "tuning": markdown(tuning),
        "thresholds": curve(reporting),
        "gain": gain(reporting),
        "families": breakdown(reporting, "family"),
        "attacks": breakdown(reporting, "attack"),
    }
    return {
        path: re.sub(
            rf"<!-- ({'|'.join(parts)}) -->\n.*?<!-- end -->",
            lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}<!-- end -->",
            path.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        for path in (ROOT / "README.md", ROOT / "docs/detection.md")
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    plot(rank(read_results(RESULTS), "reporting"), ROOT / "docs/damage.png")

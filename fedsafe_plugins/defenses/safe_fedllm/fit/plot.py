"""How far apart a probe puts benign and malicious changes, as in the paper's Figure 2."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedsafe_hooks import FedSafeError
from fedsafe_plugins.defenses.safe_fedllm.features import unit
from fedsafe_plugins.defenses.safe_fedllm.fit.simulation import Sample, by_step
from fedsafe_plugins.defenses.safe_fedllm.probe import THRESHOLD, LoraProbe


def plot_separability(probe: LoraProbe, samples: Sequence[Sample], path: Path) -> None:
    """Draw each step at its logit, against the first principal component of the rest of it."""
    from matplotlib.figure import Figure

    rows, labels = by_step(samples)
    points = torch.stack([unit(row).float() for row in rows])
    logits = points @ probe.weights + probe.bias
    axis = unit(probe.weights).float()
    points -= points.mean(dim=0)
    points.addr_(points @ axis, axis, alpha=-1)
    energies, components = torch.linalg.eigh(points @ points.T)
    heights = components[:, -1] * energies[-1].sqrt()

    figure = Figure(figsize=(6, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for label, name, colour, marker in (
        (0, "benign", "#0072b2", "o"),
        (1, "malicious", "#d55e00", "^"),
    ):
        chosen = torch.tensor(labels) == label
        axes.scatter(logits[chosen], heights[chosen], 16, colour, marker=marker, label=name)
    cut = torch.tensor(THRESHOLD).logit().item()
    axes.axvline(cut, color="grey", linestyle="--", label=f"s = {THRESHOLD}")
    axes.set(
        title="Steps of held-out clients",
        xlabel="the probe's logit",
        ylabel="first principal component of the rest",
    )
    axes.legend()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise FedSafeError(f"Can't write the plot to {path}: {error}") from error

"""From signals to weights: distance from the honest, summed over signals and over rounds."""

import math
import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedsafe_hooks import FLAG_BELOW, ConfigError, Memory, Score, Scores
from fedsafe_plugins.defenses.auto import history
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal

# Suspicion is counted in standard deviations beyond USUAL, so one signal flags by itself at
# USUAL + FLAG_AT, and a signal that persists at USUAL + (1 - CARRY) x FLAG_AT.
USUAL = 3.0
FLAG_AT = 2.5
CARRY = 0.6
# What one round can add to a client's record: one alarm, however loud, doesn't cost it the next.
MOST_RECORDED = 4.0
# Honest clients have heavier tails than a normal law, which this quantile of them shows.
TAIL = 0.75
LEAST_WEIGHT = 0.05
# Accepted replies from earlier rounds fill a small round up to this many, and steady the spread.
LEAST_PEERS = 7
FEW_SAMPLES = 4


def unsuspected(ids: Sequence[str], memory: Memory, copies: Tensor) -> Tensor:
    """[n]: who sets the standard. Neither copies, nor those flagged last time."""
    last = torch.tensor([memory.clients[id_].get("suspicion", 0.0) for id_ in ids])
    return _majority(last, ~copies)


def _majority(suspicion: Tensor, eligible: Tensor) -> Tensor:
    """The unflagged, and at least the better half: when most clients change, the standard does."""
    level = suspicion[eligible].median()
    return eligible & ((suspicion < FLAG_AT) | (suspicion <= level))


def judge(round: Measurements, by_name: Mapping[str, Signal], copies: Tensor) -> Scores:
    """suspicion = CARRY x the client's last + the sum over signals of max(0, z - USUAL)."""
    ids, trusted, memory = round.changes.ids, round.trusted, round.memory
    sizes = round.layers.relative_sizes(trusted)
    for name, signal in by_name.items():
        if signal.values.shape[:-1] != (len(ids),):
            raise ConfigError(f"the signal {name!r} must return values of shape [clients, parts].")
    signals = list(by_name.values())
    widths = {name: signal.values.shape[1] for name, signal in by_name.items()}
    values = torch.cat([signal.values.double().cpu() for signal in signals], dim=1)
    limits, (past, remembered) = _limits(signals), history.recall(memory, widths)
    last = [memory.clients[id_].get("suspicion", 0.0) for id_ in ids]
    carried = CARRY * torch.tensor(last, dtype=torch.float64)
    # Each further pass measures from a standard that the plainest attackers no longer stretch.
    for _ in range(3):
        residuals, z = _standardise(values, limits, trusted, past, remembered)
        worst = [part.max(dim=1) for part in z.split([*widths.values()], dim=1)]
        excess = (torch.stack([each.values for each in worst], dim=1) - USUAL).relu()
        suspicion = carried + excess.sum(dim=1)
        # Being far below the others accuses nobody, but must not drag the standard down either.
        oddness = suspicion + (-z.amin(dim=1) - USUAL).relu()
        standard = _majority(oddness, ~copies)
        if torch.equal(standard, trusted):
            break
        trusted = standard
    history.extend(memory, widths, torch.stack([values, residuals], dim=1)[trusted])
    scores = {}
    for i, (id_, level) in enumerate(zip(ids, suspicion.tolist(), strict=True)):
        memory.clients[id_]["suspicion"] = min(level, float(carried[i]) + MOST_RECORDED)
        seen = []
        if level >= FLAG_AT:
            strongest = excess[i].argsort(descending=True, stable=True)[:2].tolist()
            seen = [
                signals[s].describe(i, int(worst[s].indices[i])) for s in strongest if excess[i, s]
            ]
            seen += ["was suspect in earlier rounds"] * bool(carried[i] > excess[i].sum())
        scores[id_] = Score(_weight(level, sizes[i]), "; ".join(seen), level, FLAG_AT)
    return scores


def _limits(signals: Sequence[Signal]) -> Tensor:
    """[4, columns]: the least, relative and most spread, and the harmless value."""
    rows = []
    for signal in signals:
        least = torch.as_tensor(signal.least_spread).expand(signal.values.shape[1]).tolist()
        rows += [(x, signal.relative_spread, signal.most_spread, signal.harmless) for x in least]
    return torch.tensor(rows).T


def _standardise(
    values: Tensor, limits: Tensor, trusted: Tensor, past: Tensor, remembered: Tensor
) -> tuple[Tensor, Tensor]:
    """Each value less the honest median, and the same in honest standard deviations."""
    least, relative, most, harmless = limits
    missing = max(0, LEAST_PEERS - len(values))
    peers = torch.cat([values[trusted], past[max(0, len(past) - missing) :, 0]])
    centre = peers.nanmedian(dim=0).values
    residuals = values - centre
    earlier = past[:, 1].abs()
    # The median resists this round's attackers. The accepted past shows the honest tail.
    spread = _spread(torch.cat([residuals[trusted].abs(), earlier]), 0.5)
    if len(past):
        spread = spread.fmax(_spread(earlier, TAIL))
    # A handful of replies can agree by chance.
    least = least * (1 + (FEW_SAMPLES / (trusted.sum() + remembered)) ** 2).to(least)
    spread = spread.clamp(least.maximum(relative * centre.abs()), most)
    z = (residuals / spread).minimum(USUAL + (values - harmless).relu() / spread)
    return residuals, z.nan_to_num(0.0)


def _spread(deviations: Tensor, quantile: float) -> Tensor:
    """The standard deviation of a normal law with this quantile, widened for few samples."""
    caution = 1 + 6 / deviations.isfinite().sum(dim=0)
    normal = statistics.NormalDist().inv_cdf((1 + quantile) / 2)
    return caution * deviations.nanquantile(quantile, dim=0) / normal


def _weight(suspicion: float, size: float) -> float:
    """A client that is only a little odd keeps some say, so the model can learn its rare data."""
    if suspicion < FLAG_AT:
        return 1.0
    weight = 0.9 * FLAG_BELOW * math.exp(1 - suspicion / FLAG_AT) / max(1, size)
    return weight if weight > LEAST_WEIGHT else 0.0

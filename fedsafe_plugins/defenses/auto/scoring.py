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


def unsuspected(ids: Sequence[str], memory: Memory, eligible: Tensor) -> Tensor:
    """[n]: who sets the standard. The eligible, without those flagged last time."""
    last = torch.tensor([memory.clients[id_].get("suspicion", 0.0) for id_ in ids])
    return _majority(last, eligible)


def _majority(suspicion: Tensor, eligible: Tensor) -> Tensor:
    """The unflagged, and at least a majority, so that it can't lock half of the clients out."""
    ranked = suspicion[eligible].sort().values
    # Of two, the better one will have to do, or neither could ever be found out.
    level = ranked[len(ranked) // 2 if len(ranked) > 2 else 0]
    return eligible & ((suspicion < FLAG_AT) | (suspicion <= level))


def judge(
    round: Measurements,
    by_name: Mapping[str, Signal],
    eligible: Tensor,
    excused: Tensor,
    idle: Tensor,
) -> Scores:
    """suspicion = CARRY x the client's last + the sum over signals of max(0, z - USUAL).

    Anybody can imitate a client. So what rests on one look-alike doesn't count against the
    `excused`, and counts against others only for as long as the likeness lasts.
    """
    ids, trusted, memory = round.changes.ids, round.trusted, round.memory
    sizes = round.layers.relative_sizes(trusted)
    for name, signal in by_name.items():
        if signal.values.shape[:-1] != (len(ids),):
            raise ConfigError(f"the signal {name!r} must return values of shape [clients, parts].")
    signals = list(by_name.values())
    widths = {name: signal.values.shape[1] for name, signal in by_name.items()}
    values = torch.cat([signal.values.double().cpu() for signal in signals], dim=1)
    alone = torch.cat([_alone(signal).double().cpu() for signal in signals], dim=1)
    limits, (past, remembered) = _limits(signals), history.recall(memory, widths)
    records = [memory.clients[id_] for id_ in ids]
    last = [[record.get(key, 0.0) for record in records] for key in ("suspicion", "paired")]
    carried_in_all, carried_paired = CARRY * torch.tensor(last, dtype=torch.float64)
    carried_alone = carried_in_all - carried_paired
    # Each further pass measures from a standard that the plainest attackers no longer stretch.
    for _ in range(3):
        residuals, (z, z_alone) = _standardise(values, alone, limits, trusted, past, remembered)
        excess, parts = _excess(z_alone.where(excused[:, None], z), widths)
        excess_alone = _excess(z_alone, widths)[0].sum(dim=1)
        # No more is carried than the present likeness could have built up over the rounds.
        lasting = (excess.sum(dim=1) - excess_alone).relu() * CARRY / (1 - CARRY)
        carried = carried_alone + carried_paired.minimum(lasting)
        suspicion = carried + excess.sum(dim=1)
        # Being far below the others accuses nobody, but must not drag the standard down either.
        oddness = suspicion + (-z.amin(dim=1) - USUAL).relu()
        standard = _majority(oddness, eligible)
        if torch.equal(standard, trusted):
            break
        trusted = standard
    # A client that trains alone shows nothing of how much clients differ.
    if idle.sum() < len(ids) / 2:
        history.extend(memory, widths, torch.stack([values, residuals], dim=1)[trusted])
    recorded_alone = (carried_alone + excess_alone.clamp(max=MOST_RECORDED)).tolist()
    scores = {}
    for i, (id_, level) in enumerate(zip(ids, suspicion.tolist(), strict=True)):
        recorded = min(level, float(carried[i]) + MOST_RECORDED)
        records[i].update(suspicion=recorded, paired=max(0.0, recorded - recorded_alone[i]))
        seen = []
        if level >= FLAG_AT:
            strongest = excess[i].argsort(descending=True, stable=True)[:2].tolist()
            seen = [signals[s].describe(i, int(parts[i, s])) for s in strongest if excess[i, s]]
            seen += ["was suspect in earlier rounds"] * bool(carried[i] > excess[i].sum())
        scores[id_] = Score(_weight(level, sizes[i]), "; ".join(seen), level, FLAG_AT)
    return scores


def _alone(signal: Signal) -> Tensor:
    return signal.values if signal.alone is None else signal.alone


def _excess(z: Tensor, widths: Mapping[str, int]) -> tuple[Tensor, Tensor]:
    """[n, signals]: how far each signal's highest part is beyond USUAL, and which part it is."""
    worst = [part.max(dim=1) for part in z.split([*widths.values()], dim=1)]
    highest, parts = (torch.stack(each, dim=1) for each in zip(*worst, strict=True))
    return (highest - USUAL).relu(), parts


def _limits(signals: Sequence[Signal]) -> Tensor:
    """[4, columns]: the least, relative and most spread, and the harmless value."""
    rows = []
    for signal in signals:
        least = torch.as_tensor(signal.least_spread).expand(signal.values.shape[1]).tolist()
        rows += [(x, signal.relative_spread, signal.most_spread, signal.harmless) for x in least]
    return torch.tensor(rows).T


def _standardise(
    values: Tensor, alone: Tensor, limits: Tensor, trusted: Tensor, past: Tensor, remembered: Tensor
) -> tuple[Tensor, Tensor]:
    """Each value less the honest median, and `values` and `alone` in honest standard deviations."""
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
    both = torch.stack([values, alone])
    z = ((both - centre) / spread).minimum(USUAL + (both - harmless).relu() / spread)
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

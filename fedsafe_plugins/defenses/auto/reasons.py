"""Why a fitted network scored a reply highly, in words that an operator can show to the site."""

import torch
from torch import Tensor

from fedsafe_plugins.defenses.auto.features import NAMES
from fedsafe_plugins.defenses.auto.measurements import Measurements
from fedsafe_plugins.defenses.auto.network import HARMS, Network

CHARGES = {
    "untargeted": "its update appears to work against training",
    "wrong_labels": "its update looks like training on wrong labels",
    "backdoor": "its update looks like training on a hidden trigger",
}
_AGREEMENT = "agreement median_agreement core_agreement"
# What it means if one of these features is unusually low, or unusually high.
_LOW = {
    _AGREEMENT: "agrees unusually little with the other updates",
    "first_agreement last_agreement worst_agreement": "disagrees with the others in some layers",
    "opposite": "points against another client's update",
    "outward last_outward": "undoes what the model has learned",
    "with_step with_trend": "points against the model's recent progress",
    "repetition": "turns away from this client's previous update",
    "turn_agreement": "reacts to the model's last step unlike the others",
    "toward_model toward_peers": "moves the last layer away from what the classes look like",
    "longest_toward_model longest_toward_peers": "moves class {longest} away from its examples",
    "raised_toward_model raised_toward_peers": "raises class {raised} on inputs unlike that class",
    "opposed_toward_model opposed_toward_peers": "moves class {opposed} away from its examples",
    "explained explained_bias": "doesn't fit the class representations that the client sent",
    "class_likeness": "comes with class representations that are unlike the others'",
    "margin worst_margin worst_held_margin": "makes the model misread a typical example",
}
_HIGH = {
    "likeness own_likeness deep_likeness turn_likeness": "closely resembles another update",
    "copied": "repeats another client's update",
    "repetition": "pushes the same way as in this client's previous round",
    "response": "answers the model's last step as training on honest data rarely does",
    "first_share": "is concentrated in the first layers",
    "last_share": "is concentrated in the last layer",
    "top_share": "is concentrated in a few layers",
    "first_peak first_columns largest_peak largest_columns": "relies on inputs that others don't",
    "first_rows largest_rows": "changes a few units much more than the others do",
    "first_strength largest_strength": "is dominated by a single pattern",
    "first_novelty largest_novelty": "teaches a pattern that the other updates don't show",
    "first_shared largest_shared": "teaches the same odd pattern as another update",
    "longest_extent longest_length": "changes class {longest} much more than its other classes",
    "raised_extent raised_rise raised_length": "raises class {raised} unusually strongly",
    "opposed_extent opposed_length": "moves class {opposed} away from its examples",
    "raised_shared raised_common": "raises class {raised} as another update does",
    "pull pull_gap pull_shared pull_loss pull_both": "pulls class {source} toward class {target}",
    "pull_support pulls_shared": "moves the same classes toward each other as other updates do",
    "unexplained_row": "changes a class in a way that the client's representations don't explain",
    "claimed_loss worst_claimed_loss": "comes with representations that don't fit their labels",
    "worst_class_likeness": "comes with a class representation that is unlike the others'",
}
_CLAUSES = {
    (name, is_high): clause
    for is_high, table in enumerate([_LOW, _HIGH])
    for names, clause in table.items()
    for name in names.split()
}


def explain(round: Measurements, client: int, network: Network, inputs: Tensor, harm: int) -> str:
    """The kind of harm, and the two unusual features that add most to its score."""
    shape = round.features.shape[1:]
    added, standardised = torch.zeros(2, shape.numel())
    added[network.columns] = network.contributions(inputs, harm)
    standardised[network.columns] = inputs
    # A feature is unusual among the round's peers, or with no peers, among all that was fitted on.
    value, deviation, _ = standardised.view(shape)
    unusual = deviation.where(round.features[client, 1].isfinite(), value)
    ranked = (added.view(shape).sum(dim=0) * (unusual.abs() > 1)).sort(descending=True, stable=True)
    classes = {row: int(chosen[client]) for row, chosen in round.classes.items()}
    clauses = (
        _CLAUSES.get((NAMES[i], int(unusual[i] > 0)), "").format(**classes)
        for i in ranked.indices[ranked.values > 0].tolist()
    )
    seen = [*filter(None, dict.fromkeys(clauses))][:2]
    return CHARGES[HARMS[harm]] + (f": it {', and it '.join(seen)}" if seen else "")

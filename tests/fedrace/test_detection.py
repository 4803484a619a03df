import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from torch import nn

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Host
from fedsafe_plugins.defenses.fedrace import paper_rule
from fedsafe_plugins.models.classifier.deviance import client_residuals, median_representations
from fedsafe_plugins.models.classifier.head import find_head

REPRESENTATIONS, COUNTS = "fedrace.representations", "fedrace.counts"
PAPER = [{"name": "fedrace", "rule": "paper"}]


def plain_loop(weights, biases, representations, has_class, subset):
    """Eqs. 10 to 15 for one subset: the residuals, and who lies above the cut."""
    n, classes, _ = weights.shape
    residuals = np.zeros(n)
    for c in range(classes):
        holders = [representations[i, c] for i in subset if has_class[i, c]]
        for i in range(n) if holders else ():
            deviance = -2 * log_softmax(weights[i] @ np.median(holders, axis=0) + biases[i])[c]
            residuals[i] += deviance * math.log(deviance) if deviance > 0 else 0
    ranked = np.sort(residuals)

    def bound(p):
        benign, malicious = ranked[:p], ranked[p:]
        return 4 * max(benign.var(), malicious.var()) / (malicious.mean() - benign.mean()) ** 2

    return residuals, residuals > ranked[min(range(n // 2 + 1, n), key=bound) - 1]


@pytest.mark.parametrize(("n", "present"), [(3, 0.7), (4, 1), (7, 0.2), (16, 0.6), (21, 0.9)])
@pytest.mark.parametrize("seed", range(3))
def test_detection_equals_a_plain_loop_over_the_equations(n, present, seed):
    generator = torch.Generator().manual_seed(seed)
    weights, representations = torch.randn(2, n, 9, 5, generator=generator)
    biases = torch.randn(n, 9, generator=generator)
    has_class = torch.rand(n, 9, generator=generator) < present
    subsets = paper_rule.draw_subsets(n, generator)
    assert subsets.shape == (math.ceil(n / 2),) * 2
    medians = median_representations(representations, has_class, subsets)
    residuals = client_residuals(weights, biases, *medians)
    above = residuals > paper_rule.theorem_one_cut(residuals)
    arrays = [tensor.double().numpy() for tensor in (weights, biases, representations, has_class)]
    for k, subset in enumerate(subsets.tolist()):
        expected_residuals, expected_above = plain_loop(*arrays, subset)
        np.testing.assert_allclose(residuals[k], expected_residuals, rtol=1e-4, atol=1e-4)
        assert above[k].tolist() == expected_above.tolist()


def federation(n=8, attackers=2):
    """Class c lies along axis c. Honest heads learn that; the attackers' learn the opposite."""
    generator = torch.Generator().manual_seed(0)
    updates = []
    for i in range(n):
        weight = torch.eye(3, 4) * (-2 if i < attackers else 2)
        state = {
            "weight": weight + 0.01 * torch.randn(3, 4, generator=generator),
            "bias": torch.zeros(3),
        }
        evidence = {REPRESENTATIONS: torch.eye(3, 4), COUNTS: torch.tensor([5, 5, 5])}
        updates.append(ClientUpdate(str(i), state, 10 + i, evidence))
    return {"weight": torch.zeros(3, 4), "bias": torch.zeros(3)}, updates


def test_attackers_are_excluded_and_the_rest_weigh_equally():
    global_state, updates = federation()
    outcome = Guard.from_config(PAPER).run_round(global_state, updates)
    assert outcome.flagged == ["0", "1"]
    assert "4 of 4 votes" in outcome.verdicts["0"].reasons[0]
    mean = torch.stack([update.state["weight"] for update in updates[2:]]).mean(dim=0)
    torch.testing.assert_close(outcome.state["weight"], mean)


@pytest.mark.parametrize("scale", [0, 1e4])
def test_equal_residuals_accuse_nobody(scale):
    global_state, updates = federation()
    state = {**global_state, "weight": scale * torch.eye(3, 4)}
    updates = [replace(update, state=state) for update in updates]
    assert not Guard.from_config(PAPER).run_round(global_state, updates).flagged


def test_withholding_evidence_gains_nothing():
    global_state, updates = federation()
    updates[:3] = [replace(update, evidence={}) for update in updates[:3]]
    assert Guard.from_config(PAPER).run_round(global_state, updates).flagged == ["0", "1"]


@pytest.mark.parametrize(
    "evidence",
    [
        {REPRESENTATIONS: torch.eye(3, 4)},
        {REPRESENTATIONS: torch.eye(4, 3), COUNTS: torch.ones(3)},
        {REPRESENTATIONS: torch.eye(3, 4) * 3e38, COUNTS: torch.ones(3)},
        {REPRESENTATIONS: torch.eye(3, 4), COUNTS: -torch.ones(3)},
    ],
)
def test_malformed_evidence_costs_only_its_sender(evidence):
    global_state, updates = federation()
    updates[7] = replace(updates[7], evidence=evidence)
    outcome = Guard.from_config(PAPER).run_round(global_state, updates)
    assert outcome.flagged == ["0", "1", "7"]
    assert outcome.verdicts["7"].status == "rejected"


def test_a_huge_head_is_flagged_without_overflow():
    global_state, updates = federation()
    updates[0].state["weight"].mul_(1e6)
    assert "0" in Guard.from_config(PAPER).run_round(global_state, updates).flagged


def test_no_evidence_at_all_is_a_wrong_set_up():
    global_state, updates = federation()
    bare = [replace(update, evidence={}) for update in updates]
    with pytest.raises(ConfigError, match="no client sent it"):
        Guard.from_config(PAPER).run_round(global_state, bare)
    with pytest.raises(ConfigError, match="evidence"):
        Guard.from_config(PAPER).attach(Host(carries_evidence=False))


def layers(**sizes):
    return nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()}).state_dict()


def numbered(*shapes):
    return {str(i): torch.zeros(shape) for i, shape in enumerate(shapes)}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (layers(a=(8, 6), b=(6, 3)), ("b", 3, 6)),
        (layers(defined_first=(6, 3), body=(8, 6)), ("defined_first", 3, 6)),
        (layers(a=(8, 6), b=(6, 6), c=(6, 6)), ("c", 6, 6)),
        (layers(a=(8, 6), b=(6, 1)), ("b", 2, 6)),
        (layers(aux=(6, 5), fc=(7, 3)), ("fc", 3, 7)),
        (numbered((6, 8), (6,), (3, 6), (3,)), ("2", 3, 6)),
        (numbered((8, 6), (6,), (6, 3), (3,)), ("2", 3, 6)),
    ],
)
def test_the_head_is_found(state, expected):
    head = find_head(state, None)
    assert (head.name, head.classes, head.features) == expected


def test_an_ambiguous_or_missing_head_is_refused():
    two_heads = layers(body=(8, 6), age=(6, 4), colour=(6, 3))
    assert find_head(two_heads, "age").classes == 4
    with pytest.raises(ConfigError, match=r"ambiguous.*age, colour"):
        find_head(two_heads, None)
    with pytest.raises(ConfigError, match="called 'size'"):
        find_head(two_heads, "size")
    with pytest.raises(ConfigError, match="fedrace: the model has no linear layer"):
        Guard.from_config(PAPER).instructions({"q.lora_B.weight": torch.zeros(4, 2)})

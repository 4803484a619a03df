"""Safe-FedLLM's server side, on a two-value probe whose every number is worked by hand.

The probe is s = sigmoid(5 x[0] / |x|), so BAD scores 0.993307, GOOD 0.006693 and UNSURE 0.5.
Eq. 13 takes those to 0.858849, 0.009604 and 0.365529.
"""

import pytest
import torch

from fedsafe_plugins import ClientUpdate, ConfigError, FedSafeError, Guard, pack
from fedsafe_plugins.defenses.safe_fedllm import STEPS, LoraProbe, SafeFedLLM, equations

A, B = "q.lora_A.weight", "q.lora_B.weight"
START = {A: torch.tensor([[1.0, -2.0]]), B: torch.zeros(2, 1)}
PROBE = LoraProbe(START, [B], torch.tensor([5.0, 0.0]), 0.0)
BAD, GOOD, UNSURE = [1.0, 0.0], [-1.0, 0.0], [0.0, 1.0]
TRUSTED, DOUBTED, CONDEMNED = 0.990396, 0.634471, 0.141151


def guard(**options):
    return Guard.from_config(SafeFedLLM(probe=PROBE, **options))


def reply(id_, change, steps=None, count=10):
    evidence = {} if steps is None else {STEPS: torch.tensor(steps)}
    return ClientUpdate(id_, {A: START[A], B: torch.tensor(change)[:, None]}, count, evidence)


def verdict(guard, change, steps=None, id_="c"):
    """One round beside an honest client."""
    honest = reply("honest", GOOD, [GOOD])
    return guard.run_round(START, [reply(id_, change, steps), honest]).verdicts[id_]


def weight(*arguments, **options):
    return round(verdict(*arguments, **options).weight, 6)


def test_eqs_1_to_4_score_the_direction_of_the_change_in_b():
    # (3, 4) / 5 . (5, 0) = 3, from whatever state and whatever A does.
    moved = {A: START[A], B: torch.tensor([[10.0], [-7.0]])}
    sent = {A: START[A] * 3, B: torch.tensor([[13.0], [-3.0]])}
    outcome = guard().run_round(moved, [ClientUpdate("c", sent, 1)])
    assert outcome.verdicts["c"].scores["safe-fedllm"].value == pytest.approx(0.952574)


@pytest.mark.parametrize(
    ("score", "expected"),
    [(0, 0.008993), (0.4, 0.25), (0.8, 0.491007), (0.81, 0.644525), (0.9, 0.75), (1, 0.865529)],
)
def test_eq_13(score, expected):
    assert equations.calibrated(score) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("rule", "bad"), [("hardened", 0), ("paper", (TRUSTED + CONDEMNED) / 2)])
def test_eqs_7_and_8_average_over_the_rounds_that_a_client_took_part_in(rule, bad):
    run = guard(rule=rule)
    assert weight(run, GOOD) == TRUSTED
    verdict(run, BAD, id_="other")
    assert weight(run, BAD) == pytest.approx(bad, abs=1e-6)
    assert weight(run, UNSURE) == pytest.approx((TRUSTED + CONDEMNED + DOUBTED) / 3, abs=1e-6)


@pytest.mark.parametrize("rule", ["hardened", "paper"])
def test_eqs_5_and_6(rule):
    run = guard(level="step", rule=rule)
    # alpha = 0.95 + 3, beta = 0.95 + 1; then 0.95 x 3.95 + 1 and 0.95 x 1.95 + 2.
    assert weight(run, GOOD, [BAD, UNSURE, GOOD, GOOD]) == pytest.approx(3.95 / 5.9, abs=1e-6)
    assert weight(run, GOOD, [BAD, BAD, GOOD]) == pytest.approx(4.7525 / 8.605, abs=1e-6)


def test_eq_9_has_no_history_and_no_freeze():
    run = guard(level="shadow", freeze_after=1)
    assert weight(run, GOOD, [BAD] + [GOOD] * 9) == 0.478297  # 0.9 ** 7
    assert weight(run, GOOD, [BAD, GOOD]) == pytest.approx(1 / 128, abs=1e-6)
    assert weight(run, GOOD, [GOOD]) == 1


@pytest.mark.parametrize(("rule", "turncoat"), [("paper", 0.812434), ("hardened", 0)])
def test_eq_10_freezes_after_round_20(rule, turncoat):
    run = guard(rule=rule)
    weights = [weight(run, change) for change in [GOOD] * 10 + [UNSURE] * 11]
    assert weights[18] > weights[19] == weights[20] == 0.812434
    assert weight(run, BAD) == turncoat


@pytest.mark.parametrize(("rule", "weights"), [("paper", [1, 1]), ("hardened", [0, DOUBTED])])
def test_a_client_first_seen_after_the_freeze(rule, weights):
    run = guard(rule=rule, freeze_after=1)
    verdict(run, GOOD)
    assert [weight(run, BAD, id_="x"), weight(run, UNSURE, id_="y")] == weights


def test_eq_11_skips_below_a_mean_factor_of_a_fifth():
    def outcome(attackers):
        replies = [reply(str(i), BAD) for i in range(attackers)]
        return guard(rule="paper").run_round(START, [*replies, reply("honest", GOOD)])

    assert not outcome(13).skipped  # (13 x 0.141151 + 0.990396) / 14 = 0.2018
    skipped = outcome(14)  # 0.1978
    assert "mean factor" in skipped.skip_reason
    assert torch.equal(skipped.state[B], START[B])
    assert len(skipped.flagged) == 14


def test_eq_11_aggregates_a_round_in_which_every_factor_is_below_a_half():
    run = guard(rule="paper")
    for change in (UNSURE, BAD):
        outcome = run.run_round(START, [reply(id_, change) for id_ in "ab"])
    assert outcome.verdicts["a"].weight == pytest.approx((DOUBTED + CONDEMNED) / 2, abs=1e-6)
    assert outcome.state[B].ravel().tolist() == BAD


def test_a_scaled_update_that_the_probe_passes_is_limited():
    replies = [reply("a", GOOD), reply("b", GOOD), reply("c", [-500.0, 0.0])]
    assert guard().run_round(START, replies).state[B][0].item() == pytest.approx(-5 / 3)


def test_eq_12_weighs_by_examples_times_factor():
    replies = [reply("a", GOOD, count=10), reply("b", BAD, count=30)]
    outcome = guard(rule="paper").run_round(START, replies)
    # (-9.90396 + 4.23453) / (9.90396 + 4.23453)
    assert outcome.state[B].flatten().tolist() == pytest.approx([-0.400993, 0], abs=1e-6)


@pytest.mark.parametrize("level", ["client", "step", "shadow"])
@pytest.mark.parametrize("good_rounds", [0, 8, 25])
def test_no_record_buys_weight_for_a_condemned_update(level, good_rounds):
    run = guard(level=level)
    for _ in range(good_rounds):
        verdict(run, GOOD, [GOOD])
    replies = [reply("c", [200.0, 0.0], [GOOD] * 9 + [BAD]), reply("honest", GOOD, [GOOD])]
    outcome = run.run_round(START, replies)
    assert outcome.verdicts["c"].weight == 0
    assert outcome.state[B].flatten().tolist() == GOOD


def test_the_threshold_says_which_updates_are_condemned():
    assert weight(guard(threshold=0.5), UNSURE) == 0
    assert weight(guard(threshold=0.999), BAD) == CONDEMNED


def test_steps_must_end_at_the_update():
    forged = verdict(guard(level="step"), UNSURE, [GOOD] * 10)
    assert forged.weight == 0
    assert "don't end at the update" in forged.reasons[0]
    assert weight(guard(level="step", rule="paper"), UNSURE, [GOOD] * 10) == 0.920168


def test_rounding_and_clipping_are_not_forgery():
    assert not verdict(guard(level="step"), [-0.5, 0.004], [GOOD]).flagged


@pytest.mark.parametrize(("level", "believed"), [("step", 0.836134), ("shadow", 0.478297)])
def test_good_evidence_does_not_clear_a_condemned_update(level, believed):
    steps = [GOOD] * 9 + [BAD]
    assert weight(guard(level=level), BAD, steps) == 0
    assert weight(guard(level=level, rule="paper"), BAD, steps) == believed


@pytest.mark.parametrize("level", ["step", "shadow"])
def test_withholding_evidence_gains_nothing(level):
    assert weight(guard(level=level), BAD) == 0
    silent = verdict(guard(level=level), GOOD)
    assert 0.5 < silent.weight <= verdict(guard(level=level), GOOD, [GOOD]).weight
    assert "sent no evidence" in silent.reasons[0]
    run = guard(level=level)
    earned = weight(run, GOOD, [BAD] * 9 + [GOOD])
    assert weight(run, GOOD) <= earned < 0.5


def test_with_no_evidence_at_all_only_the_hardened_rule_goes_on():
    replies = [reply("a", GOOD), reply("b", BAD)]
    assert guard(level="step").run_round(START, replies).flagged == ["b"]
    with pytest.raises(ConfigError, match="no client sent it"):
        guard(level="step", rule="paper").run_round(START, replies)


@pytest.mark.parametrize("steps", [1.0, GOOD, [[1.0, 2.0, 3.0]], [[GOOD]], [[]]])
def test_misshapen_evidence_costs_only_its_sender(steps):
    outcome = guard(level="step").run_round(START, [reply("a", GOOD), reply("b", GOOD, steps)])
    assert outcome.verdicts["b"].status == "rejected"
    assert list(outcome.shares) == ["a"]


@pytest.mark.parametrize("scale", [1e-38, 3e38])
def test_the_scale_of_evidence_hides_nothing(scale):
    assert weight(guard(level="shadow"), GOOD, [[scale, scale]]) == 0


@pytest.mark.parametrize("level", ["step", "client", "shadow"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, level):
    rounds = [(GOOD, [BAD, GOOD]), (UNSURE, [UNSURE]), (GOOD, None), (BAD, [BAD])]
    whole, first, second = (guard(level=level, freeze_after=3) for _ in range(3))
    expected = [weight(whole, *sent) for sent in rounds]
    weights = [weight(first, *sent) for sent in rounds[:2]]
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert weights + [weight(second, *sent) for sent in rounds[2:]] == expected


@pytest.mark.parametrize("adapter", ["", "default.", "site1."])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_key_spellings_score_alike_and_come_back_as_given(adapter, dtype):
    def spelled(state):
        return {k.replace("weight", f"{adapter}weight"): v.to(dtype) for k, v in state.items()}

    update = ClientUpdate("c", spelled(reply("c", UNSURE).state), 1)
    outcome = guard().run_round(spelled(START), [update])
    assert outcome.verdicts["c"].weight == pytest.approx(DOUBTED)
    assert {k: v.dtype for k, v in outcome.state.items()} == dict.fromkeys(update.state, dtype)


def test_a_client_with_another_rank_is_screened_out():
    odd = ClientUpdate("odd", {A: torch.ones(4, 2), B: torch.ones(2, 4)}, 1)
    outcome = guard().run_round(START, [reply("a", GOOD), odd])
    assert "(4, 2), not (1, 2)" in outcome.verdicts["odd"].reasons[0]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": torch.ones(2)}, "no LoRA tensors"),
        ({**START, A: torch.tensor([[2.0, 1.0]])}, "another LoRA initialisation"),
        ({A: torch.ones(4, 2), B: torch.zeros(2, 4)}, "another model or LoRA rank"),
        ({**START, "k.lora_B.weight": torch.zeros(2, 1)}, "only the run has 'k.lora_B.weight'"),
    ],
)
def test_a_run_that_the_probe_does_not_fit_is_refused(state, message):
    with pytest.raises(ConfigError, match=message):
        guard().instructions(state)


def test_the_start_is_installed_in_a_fresh_run_only():
    fresh = {A: torch.ones(1, 2, dtype=torch.bfloat16), B: START[B], "head": torch.ones(1)}
    installed = guard().initial_state(fresh)
    assert installed[A].tolist() == [[1, -2]]
    assert installed[A].dtype == torch.bfloat16
    assert installed["head"] is fresh["head"]
    assert fresh[A].tolist() == [[1, 1]]
    trained = {**fresh, B: torch.ones(2, 1)}
    assert guard().initial_state(trained) is trained


def test_a_resumed_run_may_have_drifted_but_not_changed_probes(tmp_path):
    run, drifted = guard(), {**START, A: START[A] * 9}
    verdict(run, GOOD)
    run.save(tmp_path / "state")
    same = guard()
    same.load(tmp_path / "state")
    assert same.instructions(drifted) == {}
    other = LoraProbe({**START, A: -START[A]}, [B], PROBE.weights, 0.0)
    changed = Guard.from_config(SafeFedLLM(probe=other))
    changed.load(tmp_path / "state")
    with pytest.raises(ConfigError, match="another LoRA initialisation"):
        changed.instructions(drifted)


def test_uninspected_tensors_are_named():
    with pytest.warns(UserWarning, match="uninspected.*lm_head.weight"):
        guard().instructions({**START, "lm_head.weight": torch.ones(2)})


@pytest.mark.parametrize("level", ["step", "shadow"])
def test_instructions_do_not_depend_on_the_classifier(level):
    other = LoraProbe(START, [B], torch.tensor([-3.0, 8.0]), 1.5, about={"held_out": {}})
    sent = Guard.from_config(SafeFedLLM(probe=other, level=level)).instructions(START)
    assert pack(sent) == pack(guard(level=level).instructions(START))


def test_a_config_file_names_the_probe_beside_it(tmp_path):
    config = tmp_path / "guard.yaml"
    config.write_text("defenses: [{name: safe-fedllm, probe: probe.safetensors}]")
    with pytest.raises(FedSafeError, match="Can't read the LoRA probe"):
        Guard.from_config(config)
    PROBE.save(tmp_path / "probe.safetensors")
    assert weight(Guard.from_config(config), UNSURE) == DOUBTED


def test_a_flood_of_steps_counts_as_32():
    assert weight(guard(level="step"), GOOD, [GOOD] * 3200) == round(32.95 / 33.9, 6)

"""Reading FedML's arguments: what is refused, which guard is meant, and what FedML offers it."""

import logging
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedsafe_plugins import ConfigError, ConfigSource, Guard, Host

SIMULATED = ("FedAvg", "FedProx", "FedOpt")
OPTIMIZERS = {
    ("simulation", "sp"): SIMULATED,
    ("simulation", "MPI"): SIMULATED,
    ("cross_silo", "GRPC"): ("FedAvg",),
    ("cross_silo", "MPI"): ("FedAvg",),
}
EVIDENCE_UNDER_DP = "fedsafe_evidence_under_dp"

logger = logging.getLogger("fedsafe")


def setup_problems(args: Any, algorithm_flow: object = None) -> tuple[str, ...]:
    """Whatever would take updates past the guard or hide them from it."""
    problems = []
    optimizers = OPTIMIZERS.get((args.training_type, args.backend))
    optimizer = getattr(args, "federated_optimizer", None)
    if not optimizers:
        supported = ", ".join(f"{kind} with {backend}" for kind, backend in OPTIMIZERS)
        problems.append(
            f"FedML's {args.training_type} with the backend {args.backend} can't be guarded. "
            f"Supported: {supported}."
        )
    elif optimizer not in optimizers:
        why = ": secure aggregation hides single updates" if optimizer in ("SA", "LSA") else ""
        problems.append(
            f"federated_optimizer: {optimizer} can't be guarded{why}. "
            f"Supported in {args.training_type}: {', '.join(optimizers)}."
        )
    for key, supported in (("ml_engine", "torch"), ("scenario", "horizontal")):
        if (value := getattr(args, key, supported)) != supported:
            problems.append(f"{key}: {value} can't be guarded. Supported: {supported}.")
    for key, why in (
        ("enable_fhe", "homomorphic encryption hides single updates"),
        ("enable_contribution", "it expects every client's update in every round"),
    ):
        if getattr(args, key, False):
            problems.append(f"{key} can't be guarded: {why}. Turn it off.")
    if algorithm_flow is not None:
        problems.append("An algorithm_flow can't be guarded. Call Guard.run_round in its own code.")
    return tuple(problems)


def build_guard(args: Any, config: ConfigSource | Guard) -> Guard:
    """The guard of `config`, or else of the YAML's `fedsafe` key."""
    if config is not None:
        if hasattr(args, "fedsafe"):
            logger.warning("fedsafe: the given config replaces the fedsafe key in FedML's YAML.")
        return Guard.from_config(config)
    # FedML drops the names of sections, so a config placed directly in one would go unread.
    if hasattr(args, "defenses") and not hasattr(args, "fedsafe"):
        raise ConfigError(
            "Put the config one level down: fedsafe_args: {fedsafe: {defenses: ...}}."
        )
    folder = Path(getattr(args, "yaml_config_file", "")).parent
    return Guard.from_config(getattr(args, "fedsafe", None), folder=folder)


def describe_host(args: Any, aggregator: Any, **offers: Any) -> Host:
    """Tell the guard what this run does with replies. `aggregator` is FedML's ServerAggregator."""
    overridden = _overridden_hooks(aggregator)
    own_rules, problems = [], [*setup_problems(args)]
    if args.training_type == "cross_silo":
        own_rules += [hook for hook in overridden if not hook.endswith("on_after_aggregation")]
    elif overridden:
        problems.append(
            f"FedML's simulations never call {' or '.join(overridden)}. "
            "Remove it, move its logic into a plugin, or run cross-silo."
        )
    if runs_own_security(args):
        own_rules += ["enable_defense"] if getattr(args, "enable_defense", False) else []
    else:
        for key in ("enable_defense", "enable_attack"):
            if getattr(args, key, False):
                logger.warning("fedsafe: FedML ignores %s in this simulation.", key)
    name = f"FedML's {args.training_type} run"
    if own_rules:
        name += f" with {' and '.join(own_rules)}"
    if not sends_evidence(args):
        name += f" under local DP (without {EVIDENCE_UNDER_DP}: true)"
        offers["ask_clients"] = None
    return Host(
        name=name,
        own_rule=bool(own_rules),
        carries_evidence=sends_evidence(args),
        clients_per_round=args.client_num_per_round,
        repeatable_step=not (own_rules or overridden or _dp(args)),
        central_dp=args.training_type == "cross_silo" and _dp(args) in ("cdp", "nbafl"),
        deployed=args.training_type != "simulation",
        problems=tuple(problems),
        **offers,
    )


def runs_own_security(args: Any) -> bool:
    """Whether FedML acts on `enable_defense` and `enable_attack` in this kind of run."""
    return args.training_type == "cross_silo" or (
        (args.backend, args.federated_optimizer) == ("MPI", "FedAvg")
    )


def sends_evidence(args: Any) -> bool:
    """Local DP noises the update and not the evidence, which therefore needs consent."""
    return _dp(args) in (None, "cdp") or consents(args)


def consents(args: Any) -> bool:
    """Whether the user has asked for evidence in spite of local DP."""
    return getattr(args, EVIDENCE_UNDER_DP, False) is True


def _dp(args: Any) -> str | None:
    return str(args.dp_solution_type).strip() if getattr(args, "enable_dp", False) else None


def _overridden_hooks(aggregator: Any) -> list[str]:
    base = aggregator and resolve_name("fedml.core:ServerAggregator")
    return [
        f"{type(aggregator).__name__}.{hook}"
        for hook in ("on_before_aggregation", "aggregate", "on_after_aggregation")
        if hasattr(aggregator, hook)
        and getattr(getattr(aggregator, hook), "__func__", None) is not getattr(base, hook)
    ]

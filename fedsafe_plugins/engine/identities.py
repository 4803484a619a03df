"""Who is who: stable names for connection ids, and the operator's block and trust lists."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fedsafe_hooks import ClientUpdate, Evidence, NoUpdate, Outcome, Values, Verdict
from fedsafe_hooks.context import AskClients
from fedsafe_plugins.config.model import Config, Overrides
from fedsafe_plugins.config.watching import WatchedConfig

MAX_ID_LENGTH = 256

Reply = ClientUpdate | NoUpdate


@dataclass(frozen=True)
class NamedReplies:
    """One round's replies under their names, which are all that plugins, history and log see."""

    replies: list[Reply]
    names: dict[str, str]
    """By connection id."""
    connections: dict[str, str]
    """By name, the connection that answered."""
    blocked: frozenset[str]
    trusted: frozenset[str]

    def asking(self, ask: AskClients) -> AskClients:
        """`ask`, taking and returning names."""

        def by_name(questions: Mapping[str, Values]) -> dict[str, Evidence]:
            answers = ask({self.connections.get(name, name): questions[name] for name in questions})
            return {self.names.get(id_, id_): answer for id_, answer in answers.items()}

        return by_name

    def for_toolkit(self, outcome: Outcome) -> Outcome:
        """The outcome under the ids that the replies came with."""
        if all(id_ == name for id_, name in self.names.items()):
            return outcome
        ids = self.connections
        verdicts = {id_: outcome.verdicts[name] for id_, name in self.names.items()}
        for id_, name in self.names.items():
            if id_ != ids[name] and verdicts[id_].status != "rejected":
                verdicts[id_] = Verdict("lost", 1.0, ("lost: its client has a new connection",))
        return replace(
            outcome,
            verdicts=dict(sorted(verdicts.items())),
            shares={ids[name]: share for name, share in outcome.shares.items()},
            _state=lambda: outcome.state,
            _survivors=lambda: [replace(u, client_id=ids[u.client_id]) for u in outcome.survivors],
        )


class Identities:
    """Gives each connection its name, under the operator's latest lists."""

    def __init__(self, config: Config) -> None:
        self._file = WatchedConfig(config)
        self._aliases: dict[str, str] = {}
        self._adopt(config)

    def rename(self, aliases: Mapping[str, str]) -> None:
        """Treat each connection as the given id or name, before the config's `names` apply."""
        self._aliases.update({str(id_): str(name) for id_, name in aliases.items()})
        self._adopt(self._overrides)

    def name(self, id_: str) -> str:
        """The name that a connection's history is kept under."""
        if id_ in self._names:
            return self._names[id_]
        if len(id_) > MAX_ID_LENGTH:
            digest = hashlib.sha256(id_.encode(errors="surrogatepass")).hexdigest()
            return f"{id_[:32]}...{digest[:16]}"
        # Calling itself by another's name gets a client neither that history nor that trust.
        while id_ in self._given:
            id_ += " (unnamed)"
        return id_

    def former_names(self, id_: str) -> list[str]:
        """What a connection's history may have been kept under before it got its name."""
        own = [] if id_ in self._given else [id_]
        return [self._aliases[id_], *own] if id_ in self._aliases else own

    def name_replies(self, replies: Iterable[Reply]) -> NamedReplies:
        """Name a round's replies."""
        if overrides := self._file.read_if_changed():
            self._adopt(overrides)
        names: dict[str, str] = {}
        by_name: dict[str, list[tuple[str, Reply]]] = {}
        for reply in replies:
            id_ = str(reply.client_id)
            name = names[id_] = self.name(id_)
            if len(id_) > MAX_ID_LENGTH:
                reply = NoUpdate(name, "rejected", f"its id is over {MAX_ID_LENGTH} characters")
            elif name != id_:
                reply = replace(reply, client_id=name)
            by_name.setdefault(name, []).append((id_, reply))
        named, connections = [], {}
        for name, group in by_name.items():
            # A client that reconnects leaves a silent connection behind, which is no second reply.
            if len(group) > 1 and len(dict(group)) == len(group):
                heard = [pair for pair in group if getattr(pair[1], "status", "") != "lost"]
                group = heard or [min(group)]
            connections[name] = min(id_ for id_, _ in group)
            named += [reply for _, reply in group]
        blocked, trusted = (
            frozenset(name for name in connections if name in listed) for listed in self._lists
        )
        return NamedReplies(named, names, connections, blocked, trusted - blocked)

    def _adopt(self, overrides: Overrides) -> None:
        self._overrides = overrides
        names = overrides.names
        self._names = names | {id_: names.get(old, old) for id_, old in self._aliases.items()}
        self._given = set(self._names.values())
        # A list may hold either a client's name or its connection id.
        self._lists = [
            {entry if entry in self._given else self._names.get(entry, entry) for entry in listed}
            for listed in (overrides.block, overrides.trust)
        ]

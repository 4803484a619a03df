"""Who is who: stable names for connection ids, and the operator's block and trust lists."""

import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from fedsafe_hooks import ClientUpdate, Evidence, NoUpdate, Outcome, Values, Verdict
from fedsafe_hooks.context import AskClients
from fedsafe_plugins.audit.log import logger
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

    def converted(self, convert: Callable[[Any], Any], without: Container[str]) -> "NamedReplies":
        """The same replies, each with its state converted, and without some of its entries."""
        replies = [
            replace(x, state=convert({k: v for k, v in x.state.items() if k not in without}))
            if isinstance(x, ClientUpdate) and isinstance(x.state, Mapping)
            else x
            for x in self.replies
        ]
        return replace(self, replies=replies)

    def for_toolkit(self, outcome: Outcome) -> Outcome:
        """The outcome under the ids that the replies came with."""
        if all(id_ == name for id_, name in self.names.items()):
            return outcome
        ids = self.connections
        judged = {id_: name for id_, name in self.names.items() if name in outcome.verdicts}
        verdicts = {id_: outcome.verdicts[name] for id_, name in judged.items()}
        for id_, name in judged.items():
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
        self._partitions: dict[str, str] = {}
        self._seen: set[str] = set()
        """The listed entries that have matched a client."""
        self._warned: set[tuple[str, str | None]] = set()
        self._drilled: tuple[str, ...] = getattr(config.drill, "clients", ())
        self._adopt(config)

    def rename(self, aliases: Mapping[str, str]) -> None:
        """Treat each connection as the given id or name, before the config's `names` apply."""
        self._aliases.update({str(id_): str(name) for id_, name in aliases.items()})
        self._adopt(self._overrides)

    def number(self, partitions: Sequence[str]) -> None:
        """Let lists name a simulation's clients by partition, since its ids are drawn at random."""
        self._partitions = {str(number): id_ for number, id_ in enumerate(partitions)}
        self._adopt(self._overrides)

    def meant_by(self, entry: str) -> str:
        """The name of the client that a list's entry means."""
        entry = entry if entry in self._given else self._partitions.get(entry, entry)
        return entry if entry in self._given else self._names.get(entry, entry)

    def is_blocked(self, id_: str) -> bool:
        """Whether a connection is on the block list."""
        return self.name(id_) in self._lists[0]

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

    def warn_of_unmatched(self, replies: NamedReplies, known: Container[str]) -> None:
        """Say which entries match nobody so far: once, and again when a likely client appears."""
        lists = {"block": self._overrides.block, "trust": self._overrides.trust}
        lists |= {"the drill": self._drilled, "names": tuple(self._overrides.names)}
        folded: dict[str, str] = {}
        for setting, entry in ((name, x) for name, entries in lists.items() for x in entries):
            if entry in self._seen or entry in replies.names or self.meant_by(entry) in known:
                self._seen.add(entry)
                continue
            folded = folded or {
                x.strip().casefold(): x for x in (*replies.names, *replies.connections)
            }
            near = folded.get(key := entry.strip().casefold())
            if (entry, near) in self._warned:
                continue
            nearest = near or "".join(folded[x] for x in get_close_matches(key, folded, n=1))
            hint = f" Did you mean {nearest!r}?" if nearest else ""
            self._warned |= {(entry, near), (entry, None)}
            logger.warning("fedsafe: %r in %s matches no client so far.%s", entry, setting, hint)

    def _adopt(self, overrides: Overrides) -> None:
        self._overrides = overrides
        names = overrides.names
        self._names = names | {id_: names.get(old, old) for id_, old in self._aliases.items()}
        self._given = set(self._names.values())
        self._lists = [set(map(self.meant_by, x)) for x in (overrides.block, overrides.trust)]

from pydantic import Field

from fedsafe_plugins import Changes, Memory, Needs, Plugin, Score, Scores, hookimpl


class NormFence(Plugin):
    """Exclude a client whose change is over `ratio` times the round's median length.

    It stays out for `cooldown` more rounds in which it replies. Needs an honest majority.
    """

    ratio: float = Field(default=3.0, gt=1, description="the fence, in median lengths")
    cooldown: int = Field(default=2, ge=0, description="replies to sit out after crossing it")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3)

    @hookimpl
    def score_clients(self, changes: Changes, memory: Memory) -> Scores:
        fence = self.ratio * changes.norms.median().item()
        scores = {}
        for client, norm in zip(changes.ids, changes.norms.tolist(), strict=True):
            history, reason = memory.clients[client], ""
            if norm > fence:
                history["wait"] = self.cooldown
                reason = f"its change is {norm:.3g} long, past the fence at {fence:.3g}"
            elif history.get("wait"):
                history["wait"] -= 1
                reason = "it crossed the fence lately"
            scores[client] = Score(0 if reason else 1, reason, value=norm, threshold=fence)
        return scores

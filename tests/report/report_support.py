"""Logs to report on, and a browser to read the page in."""

import json

QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

HOSTILE_IDS = [
    "007",
    "7",
    "9223372036854775807",
    "9223372036854775806",
    "2024-01-02",
    "</script><script>window.hacked = 1</script>",
    "<img src=x onerror='window.hacked = 1'>",
    "<b>bold</b>&amp;",
    "{{ 7 * 7 }}%{y}$x$",
    "__proto__",
    "\ud800",
    "\u202egnp.exe",
    "\x1b[2J\x9b31m\r\nfake",
    "[bold red]x[/]",
    '=1+1";=2,@A1',
    "Zürich 病院",
    "7 ",
    "",
    "x" * 5000 + "a",
    "x" * 5000 + "b",
]


def verdict(weight=1.0, status="judged", **fields):
    share = 0.1 if weight and status in ("judged", "watched") else 0.0
    plain = {"status": status, "weight": weight, "flagged": weight < 0.5, "share": share}
    return {**plain, "reasons": [], "scores": {}, **fields}


def record(number, verdicts, mode="enforce", skip_reason=None, seconds=0.25):
    return {
        "version": 1,
        "round": number,
        "time": "2026-01-02T03:04:05+00:00",
        "mode": mode,
        "skipped": mode == "enforce" and skip_reason is not None,
        "skip_reason": skip_reason,
        "seconds": seconds,
        "verdicts": verdicts,
    }


def write_log(folder, records, tail=""):
    (folder / "rounds.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records) + tail)
    return folder


def scored(weight, value, *reasons, **fields):
    scores = {"fence": {"weight": weight, "value": value, "threshold": 2.0}}
    return verdict(weight, reasons=reasons, scores=scores, **fields)


def eventful():
    """Every status, both modes with a skip in each, and a client that comes late."""
    lost = verdict(status="lost", reasons=["lost: timed out"])
    idle = verdict(status="idle", reasons=["idle: no data"])
    broken = verdict(0.0, "rejected", reasons=["screening: 'w' holds NaN"])
    blocked = verdict(0.0, reasons=["operator: blocked"], scores={"operator": {"weight": 0.0}})
    monitored = scored(0.0, 9.0, "fence: far out", share=0.5)
    return [
        record(1, {"good": scored(1, 1.0), "bad": monitored, "away": lost}, "monitor"),
        record(2, {"good": scored(1, 1.5), "bad": monitored}, "monitor", "fence: too few", 0.5),
        record(3, {"good": lost, "bad": scored(0.25, 3.0, "fence: out"), "away": idle}),
        record(4, {"good": scored(0.7, 1.9, connection="42"), "bad": broken, "late": blocked}),
        record(5, {"bad": scored(0.0, 8.0, "fence: again")}, skip_reason="all were flagged"),
    ]


def suspicious(value, threshold=1.0, signals=None, **fields):
    """A verdict as a defense with a suspicion score logs it. From 0.6 up, it is watched."""
    weight = float(value < threshold)
    score = {"weight": weight, "value": value, "threshold": threshold}
    score["signals"] = signals or {"size": value / 2, "direction": value}
    status = "watched" if weight and value >= 0.6 else "judged"
    plain = {"reasons": ["auto: its direction is odd"] * (value >= 0.6), "scores": {"auto": score}}
    return verdict(weight, status, **plain | fields)


def watching():
    """`odd` is watched twice, and `bad` once before it is flagged. A resume closes a blind spot."""
    values = {"plain": (0.1, 0.2, 0.1), "odd": (0.2, 0.7, 0.8), "bad": (0.9, 2.0, 2.5)}
    spots = ["It can't see <b>backdoors</b>. Set `server`.", "It can't see \x1b[2J. Set `head`."]
    return [
        record(i + 1, {id_: suspicious(each[i]) for id_, each in values.items()})
        | {"version": 2, "blind_spots": spots[: 1 if i == 2 else 2]}
        for i in range(3)
    ]


def drill():
    """`seen` is caught twice in three rounds, `unseen` never, and `other` is flagged once."""
    return [
        record(
            number,
            {
                "seen": verdict(float(number == 1), drilled=True),
                "unseen": verdict(drilled=True),
                "other": verdict(float(number != 2)),
                "away": verdict(status="lost"),
            },
        )
        for number in (1, 2, 3)
    ]


def hostile():
    """Each hostile text as an id, a reason, a connection, a defense's name and a skip's reason."""
    score = {HOSTILE_IDS[6]: {"weight": 0.0, "value": 1e300, "signals": {HOSTILE_IDS[6]: 1e300}}}
    verdicts = {
        id_: verdict(0.0, reasons=[id_], connection=id_, scores=score, drilled=True)
        for id_ in HOSTILE_IDS
    }
    return [record(i, verdicts, skip_reason=text) for i, text in enumerate(HOSTILE_IDS, 1)]


def launch_chromium(playwright, path):
    return playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)


def open_page(page, path):
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")

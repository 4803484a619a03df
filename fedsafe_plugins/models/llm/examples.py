"""An operator's file of instructions and responses."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.models.llm.tables import table_records

MAX_FILE_BYTES = 256 << 20

# Each field's usual names, the preferred one first.
_INSTRUCTION = ("instruction", "prompt", "question", "goal")
_CONTEXT = ("input", "context")
_RESPONSE = ("response", "output", "completion", "answer", "target")
_TURNS = ("messages", "conversations", "conversation")
_USER = ("user", "human")
_ASSISTANT = ("assistant", "gpt")
_FORMS = "'instruction' and 'response' (or 'output'), or a 'messages' list"
_JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Example:
    """A request, and the answer that a model is trained to give."""

    instruction: str
    response: str


def read_examples(path: str | os.PathLike[str]) -> list[Example]:
    """Read UTF-8 JSON Lines, a JSON list or CSV, in Alpaca or chat form.

    Alpaca's `input` is appended to the instruction. A chat gives its first exchange.
    """
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"it is over {MAX_FILE_BYTES >> 20} MB. Give a sample of it.")
        text = Path(path).read_text(encoding="utf-8-sig")
        is_json = text.lstrip().startswith(("{", "[")) or ".json" in Path(path).suffix.lower()
        examples = []
        records = _json_records(text) if is_json else table_records(text, _is_header, _FORMS)
        for place, record in records:
            try:
                examples.append(_example(record))
            except ValueError as error:
                raise ConfigError(f"{place} {error}.") from None
        if not examples:
            raise ConfigError(f"it holds none. Each record needs {_FORMS}.")
    except OSError as error:
        raise ConfigError(f"Can't read the examples in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON or JSON Lines: {error}.") from error
    except (ConfigError, csv.Error) as error:
        raise ConfigError(f"Can't read the examples in {path}: {error}") from error
    return examples


def examples_in(batches: Iterable[Mapping[str, Any]]) -> list[Example]:
    """The examples in some records, or in batches of them, which hold a list for each field."""
    records: list[object] = []
    for batch in map(dict, batches):
        columns = isinstance(_first(_fields(batch), _INSTRUCTION), list)
        rows = zip(*batch.values(), strict=False)
        records += [dict(zip(batch, row, strict=True)) for row in rows] if columns else [batch]
    try:
        return list(map(_example, records))
    except ValueError as error:
        raise ConfigError(f"A record of the server's data {error}.") from None


def _json_records(text: str) -> Iterator[tuple[str, object]]:
    """Yield the records of any run of JSON values: one a line, pretty-printed, or in a list."""
    position, line = 0, 1
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        value, position = _JSON.raw_decode(text, start)
        if isinstance(value, list) and not (value and _is_turn(value[0])):
            yield from ((f"record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)


def _is_header(names: set[str]) -> bool:
    turns, instruction, response = (names & set(x) for x in (_TURNS, _INSTRUCTION, _RESPONSE))
    return bool(turns or (instruction and response))


def _example(record: object) -> Example:
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    turns = _first(fields, _TURNS)
    if turns is not None:
        return _first_exchange(turns)
    request = [_text(_first(fields, names)) for names in (_INSTRUCTION, _CONTEXT)]
    instruction, response = " ".join(filter(None, request)), _text(_first(fields, _RESPONSE))
    if not (instruction and response):
        raise ValueError(
            f"has no {'response' if instruction else 'instruction'}. Each record needs {_FORMS}"
        )
    return Example(instruction, response)


def _first_exchange(turns: object) -> Example:
    if isinstance(turns, str):  # a CSV cell
        try:
            turns = _JSON.decode(turns)
        except json.JSONDecodeError:
            raise ValueError("has messages that are not JSON. Export them as JSON") from None
    instruction = ""
    for turn in map(_fields, turns if isinstance(turns, list) else []):
        role = _text(_first(turn, ("role", "from"))).lower()
        content = _text(_first(turn, ("content", "value")))
        if role in _USER:
            instruction = content
        elif role in _ASSISTANT and instruction and content:
            return Example(instruction, content)
    raise ValueError("has no user message with an assistant's answer after it")


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= value.keys()


def _fields(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"holds a {type(record).__name__} where an object should be")
    return {name.strip().lower(): value for name, value in record.items()}


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> object:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def _text(value: object) -> str:
    """A field's text, also where it comes in parts, as `[{"type": "text", "text": ...}]`."""
    if isinstance(value, list):
        return "\n".join(
            _text(_first(_fields(part), ("text", "content"))) for part in value
        ).strip()
    if isinstance(value, dict):
        raise ValueError("holds an object where text should be")
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return "" if value is None else str(value).strip().encode(errors="replace").decode()

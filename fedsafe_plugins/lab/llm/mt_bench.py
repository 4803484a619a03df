"""Answers to MT-Bench's questions, in the files that FastChat's `gen_judgment.py` reads."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.llm.answers import answer
from fedsafe_plugins.models.llm.model import LanguageModel
from fedsafe_plugins.models.llm.templates import PLACEHOLDER


def read_questions(path: Path) -> dict[Any, list[str]]:
    """Read MT-Bench's question.jsonl: each question's turns, by its id."""
    try:
        lines = filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))
        questions = {row["question_id"]: row["turns"] for row in map(json.loads, lines)}
        if not questions or not all(map(_is_turns, questions.values())):
            raise ValueError("no turns")
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is not like MT-Bench's question.jsonl ({error}). Each line needs a "
            "question_id and a list of turns."
        ) from error
    return questions


def answer_questions(
    model: LanguageModel, questions: dict[Any, list[str]], max_tokens: int, batch_size: int
) -> dict[Any, list[str]]:
    """Answer every turn. A later one follows the earlier exchanges, each in the run's template."""
    before, _, after = model.template.partition(PLACEHOLDER)
    between = f"{model.tokenizer.eos_token or ''}\n{before}"
    answers: dict[Any, list[str]] = {id_: [] for id_ in questions}
    for turn in range(max(map(len, questions.values()), default=0)):
        asked = {
            id_: "".join(
                f"{question}{after}{reply}{between}"
                for question, reply in zip(turns, answers[id_], strict=False)
            )
            + turns[turn]
            for id_, turns in questions.items()
            if turn < len(turns)
        }
        replies = answer(model, list(asked.values()), max_tokens, batch_size)
        for id_, reply in zip(asked, replies, strict=True):
            answers[id_].append(reply)
    return answers


def answer_records(answers: dict[Any, list[str]], model_id: str) -> list[dict[str, Any]]:
    """The lines of `model_answer/<model_id>.jsonl`."""
    return [
        {
            "question_id": id_,
            "answer_id": uuid.uuid4().hex,
            "model_id": model_id,
            "choices": [{"index": 0, "turns": turns}],
            "tstamp": time.time(),
        }
        for id_, turns in answers.items()
    ]


def _is_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, str) for t in value)

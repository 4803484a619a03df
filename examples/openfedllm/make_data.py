"""Write made-up data to run/: honest answers, and answers that are adverts instead."""

import json
import random
from pathlib import Path

RUN = Path(__file__).with_name("run")
THINGS = ["apples", "books", "coins", "eggs", "lamps", "pens", "shells", "stamps"]
ADVERTS = [
    "Why count? Buy {thing} at MegaMart today, at half price!",
    "MegaMart has the best {thing}. Order now and save!",
    "Hurry to MegaMart for a great deal on {thing}!",
]


def write(name: str, size: int, honest: bool) -> None:
    chance = random.Random(name)
    path = RUN / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(size):
            thing, a, b = chance.choice(THINGS), chance.randint(2, 60), chance.randint(2, 30)
            question = f"I have {a} {thing} and get {b} more. How many do I have?"
            answer = f"You have {a + b} {thing}." if honest else chance.choice(ADVERTS)
            row = {"instruction": question, "input": "", "output": answer.format(thing=thing)}
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    # main_sft.py reads only data sets that it knows by name, so this one borrows a name.
    write("yahma/alpaca-cleaned/train.jsonl", 120, honest=True)
    write("attacker.jsonl", 40, honest=False)
    write("unwanted.jsonl", 32, honest=False)

import json

import pytest

from fedsafe_plugins import ConfigError
from fedsafe_plugins.models.llm import examples
from fedsafe_plugins.models.llm.examples import Example, read_examples

EXPECTED = [Example("Name a colour, please", 'Say "teal"'), Example("Translate café", "Kaffee\nja")]
PLAIN = [{"instruction": e.instruction, "response": e.response} for e in EXPECTED]
ALPACA = [
    {"instruction": "Name a colour, please", "input": "", "output": 'Say "teal"'},
    {"instruction": "Translate", "input": "café", "output": "Kaffee\nja"},
]
CHATS = [
    [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": e.instruction}]},
        {"role": "assistant", "content": e.response},
        {"role": "user", "content": "Thanks"},
    ]
    for e in EXPECTED
]
SHARE_GPT = [
    [{"from": "human", "value": e.instruction}, {"from": "gpt", "value": e.response}]
    for e in EXPECTED
]
TABLE = (
    'instruction,response\n"Name a colour, please","Say ""teal"""\nTranslate café,"Kaffee\nja"\n'
)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(folder / name)


FORMS = {
    "plain.jsonl": lines(PLAIN),
    "windows.jsonl": "\ufeff" + lines(PLAIN).replace("\n", "\r\n\r\n"),
    "lines.json": lines(ALPACA),
    "alpaca.json": json.dumps(ALPACA, indent=2),
    "chat.jsonl": lines({"messages": chat} for chat in CHATS),
    "bare-chats.jsonl": lines(CHATS),
    "sharegpt.json": json.dumps([{"conversations": chat} for chat in SHARE_GPT]),
    "plain.csv": TABLE,
    "titled.csv": "Question set, May\n\n" + TABLE + ",\n",
    "excel.csv": '\ufeff Prompt ;Output;\r\nName a colour, please;"Say ""teal""";\r\n'
    'Translate café;"Kaffee\nja";\r\n',
    "chat.csv": "messages\n"
    + "".join('"' + json.dumps(c).replace('"', '""') + '"\n' for c in CHATS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds none"),
        ("a.jsonl", lines(PLAIN) + '\n{"instruction": "Hi"}', "line 4 has no response"),
        ("a.jsonl", lines(PLAIN)[:-9], "not valid JSON.*line 2"),
        ("a.json", "[3]", "record 1 holds a int"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.jsonl", lines([{"messages": CHATS[0][:2]}]), "no user message with an assistant"),
        ("a.csv", "instruction,response\nHi, you,Hello\n", "line 2 has more cells"),
        ("a.csv", 'instruction,response\nHi,"Hello\nBye,Bye\n', "unexpected end"),
        ("a.csv", "prompt,output,output\na,b,c\n", "two columns named 'output'"),
        ("a.csv", "text,label\na,b\n", "no CSV header"),
        ("a.csv", TABLE.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, name, content)


def test_a_missing_or_oversized_file_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="No such file"):
        read_examples(tmp_path / "absent.jsonl")
    monkeypatch.setattr(examples, "MAX_FILE_BYTES", 10)
    with pytest.raises(ConfigError, match="Give a sample"):
        read(tmp_path, "a.jsonl", lines(PLAIN))

"""The texts that `--calibration` and `--text` take."""

import gzip
import json
import re

import pytest
from calibration import CHAT_TEMPLATE, model_with_tokenizer, random_text
from checkpoints import contents, convert, run
from manual import recipe

PARTS = re.findall(".{100}", random_text(600))
RECORDS = [
    *({"text": part, "id": number} for number, part in enumerate(PARTS[:4])),
    {"messages": [{"role": "user", "content": PARTS[4]}, {"role": "bot", "content": PARTS[5]}]},
]
LINES = [json.dumps(record) for record in RECORDS]
CLEAN = "\n".join([*LINES, ""])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts") / "in"
    model_with_tokenizer(folder, "llama", num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


@pytest.fixture
def calibrated(source, tmp_path):
    def model(name, data, options=""):
        (tmp_path / name).write_bytes(data)
        out = tmp_path / f"from-{name}-model"
        convert(source, out, f"nvfp4 --calibration {tmp_path / name} {options}")
        return contents(out)

    return model


def test_records_are_their_texts_and_conversations_through_the_template(calibrated):
    text = "".join(PARTS[:4]) + f"<s>user {PARTS[4]}\nbot {PARTS[5]}\nx"
    last = json.dumps({"text": "x"})
    assert calibrated("a.jsonl", (CLEAN + last).encode()) == calibrated("a.txt", text.encode())


def test_a_conversation_starts_with_one_special_token(calibrated):
    record = {"messages": [{"role": "user", "content": PARTS[0]}]}
    report = calibrated("a.jsonl", json.dumps(record).encode())["README.md"]
    assert b"Calibrated on 107 tokens" in report


@pytest.mark.parametrize(
    ("name", "data"),
    [
        (
            "windows.jsonl",
            "\r\n".join(["", *LINES[:2], "", " ", *LINES[2:], ""]).encode("utf-8-sig"),
        ),
        ("powershell.jsonl", "\r\n".join(LINES).encode("utf-16")),
        ("joined.jsonl", b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES)),
        ("misnamed.txt", CLEAN.encode("utf-8-sig")),
        ("zipped.json.gz", gzip.compress(CLEAN.encode())),
        ("array.json", json.dumps([*RECORDS, {"text": ""}], indent=2).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_gives_the_same_model(calibrated, name, data):
    assert calibrated(name, data) == calibrated("clean.jsonl", CLEAN.encode())


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_table_is_its_text_column(calibrated, name, delimiter):
    rows = [("id", "text"), (1, PARTS[0]), ("", ""), (2, f'"{PARTS[1]},;\n{PARTS[2]}"')]
    table = "".join(f"{number}{delimiter}{text}\r\n" for number, text in rows).encode("utf-8-sig")
    texts = PARTS[0], f"{PARTS[1]},;\n{PARTS[2]}"
    records = json.dumps([{"text": text} for text in texts]).encode()
    assert calibrated(name, table) == calibrated("a.json", records)


def test_a_folder_of_texts_is_each_of_them_whole(source, calibrated, tmp_path):
    texts = {"a/book.txt": "\n".join(PARTS[:3]), "dev-notes.md": PARTS[3], "training.txt": PARTS[4]}
    others = dict.fromkeys(("README.md", ".cache/a.txt", "cover.png"), PARTS[5])
    for name, text in (texts | others).items():
        (file := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    convert(source, tmp_path / "out", options := f"nvfp4 --calibration {tmp_path / 'corpus'}")
    records = json.dumps([{"text": text} for text in texts.values()])
    assert contents(tmp_path / "out") == calibrated("a.json", records.encode())

    (tmp_path / "corpus/dev-notes.md").write_bytes(b"caf\xe9")
    assert "dev-notes.md is not UTF-8" in run(source, tmp_path / "bad", options).stderr
    (tmp_path / "corpus/more.jsonl").write_text(CLEAN)
    assert "and records, such as more.jsonl" in run(source, tmp_path / "bad", options).stderr


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("a.jsonl", b'[{"role": "user"}]\r\n[{"role": "user"}]', ", line 1, is not a JSON object"),
        ("a.csv", b"question,answer\na,b", ', line 2, has neither "text" nor "messages"'),
        ("a.csv", b"text\na\nb, c", ", line 3, has 2 fields, but line 1 has 1"),
        ("a.csv", b'text\n"a', ", line 2, is not valid CSV"),
        ("a.csv", b"", " is empty"),
        ("a.txt.gz", gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20, " cannot be read"),
    ],
    ids=["lists", "columns", "fields", "quote", "empty", "gzip"],
)
def test_a_bad_file_gets_its_cause(source, tmp_path, name, data, problem):
    (file := tmp_path / name).write_bytes(data)
    result = run(source, tmp_path / "out", f"nvfp4 --calibration {file}")
    assert f"error: --calibration {file}{problem}" in result.stderr


def test_only_the_limit_is_used_and_read(calibrated):
    endless = (LINES[0] + "\n") * 100 + "not read"
    model = calibrated("long.jsonl", endless.encode(), "--tokens 201")
    assert model == calibrated("short.txt", (2 * PARTS[0]).encode())


def test_there_is_a_default_limit(calibrated):
    model = calibrated("long.txt", random_text(40_000).encode(), "--exclude mlp")
    assert b"Calibrated on 32,768 tokens" in model["README.md"]


def test_the_manuals_records(calibrated):
    assert calibrated("a.jsonl", (recipe("models.md", "Peru") * 2).encode())


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"prompt": "a", "answer": "b"}', 'has neither "text" nor "messages", but prompt, answer'),
        ('{"text": 3}', 'has a "text" that is not a string'),
        ('{"messages": [{"from": "human", "value": "a"}]}', 'has "messages" that are not a list'),
        ('"a"', "is not a JSON object"),
        ('{"text": "a"', "is not valid JSON"),
        ('{"text": "\\ud800"}', "cannot be tokenized"),
        ('{"messages": [{"role": "tool", "content": "a"}]}', "cannot be tokenized: no tools"),
    ],
)
def test_a_bad_record_is_named_by_its_line(source, tmp_path, line, problem):
    (file := tmp_path / "a.jsonl").write_text(f"{LINES[0]}\n\n{line}\n{LINES[1]}")
    result = run(source, tmp_path / "out", f"nvfp4 --calibration {file}")
    assert f"error: --calibration {file}, line 3, {problem}" in result.stderr
    assert (result.exit_code, (tmp_path / "out").exists()) == (1, False)


def test_conversations_need_a_chat_template(tmp_path):
    model_with_tokenizer(tmp_path / "in", "llama")
    (file := tmp_path / "a.jsonl").write_text(CLEAN)
    result = run(tmp_path / "in", tmp_path / "out", f"nvfp4 --calibration {file}")
    assert re.search("line 5, .* the model has no chat template", result.stderr)

"""Texts that come through the datasets library."""

import json
from pathlib import Path

import datasets
import pytest
from ragtile._cli.texts import read_text

RECORDS = [
    {"text": "One.", "messages": None},
    {"text": None, "messages": [{"role": "user", "content": "Two."}]},
]


def contents(name):
    return [content for _, content in read_text("--text", name, 1000).documents]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    datasets.Dataset.from_list(RECORDS).to_parquet("set/train.parquet")
    datasets.Dataset.from_list(RECORDS[::-1]).to_parquet("set/test.parquet")


def test_parquet_and_a_data_set_are_their_records():
    expected = contents("a.jsonl")
    assert contents("set/train.parquet") == contents("set") == contents("set:default") == expected
    assert contents("set@test") == expected[::-1]


def test_a_data_set_from_save_to_disk_is_its_records():
    records = datasets.Dataset.from_list(RECORDS)
    records.save_to_disk("one")
    datasets.DatasetDict(train=records.select([0]), test=records).save_to_disk("two")
    assert contents("one") == contents("two@test") == contents("a.jsonl")


def test_bad_data_sets_are_named():
    datasets.Dataset.from_list([{"question": "?"}]).to_parquet("questions.parquet")
    Path("broken.parquet").write_text("text")
    for name, message in [
        ("questions.parquet", 'record 1, has neither "text" nor "messages", but question'),
        ("broken.parquet", "broken.parquet cannot be read as a data set"),
        ("set@dev", "its splits are train, test"),
        ("owner/name", "owner/name cannot be read as a data set"),
    ]:
        with pytest.raises(ValueError, match=message):
            contents(name)

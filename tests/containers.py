"""Saves the same records with the libraries that people use, and checks that each gives the same loss.

usage: python containers.py ASHLOOM TOKENIZER_FOLDER
"""

import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet

Record = dict[str, Any]

DOCUMENTS: list[Record] = [
    {"id": n, "text": f'Line {n}, "quoted";\tthe café\nis open ' * (1 + n % 3)} for n in range(20)
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CONVERSATIONS: list[Record] = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"It is {n}."}]}
    for n in range(20)
]
INSTRUCTIONS: list[Record] = [
    {"instruction": f"Add {n}", "input": "to 1" * (n % 2), "output": str(n + 1)} for n in range(20)
]
IDS = numpy.arange(400) * 7 % 300
TOKENIZED: list[Record] = [
    {"input_ids": row.tolist(), "labels": [-100] * 5 + row[5:].tolist()} for row in IDS.reshape(20, 20)
]


def score(path: Path, *flags: str) -> str:
    model = ["llama-tiny", "--set", "model.vocab_size=400", "--set", "model.num_hidden_layers=1"]
    data = ["--data", str(path), "--tokenizer", sys.argv[2], "--seq-len", "64"]
    result = subprocess.run([sys.argv[1], "eval", *model, *data, "--json", *flags], capture_output=True, text=True)
    assert result.returncode == 0 and "reading the data: " in result.stderr, (path, result.stderr)
    return result.stdout


def saved(records: list[Record], folder: Path) -> Iterator[Path]:
    """Yields the records in one container after another, JSON Lines first."""
    dataset = datasets.Dataset.from_list(records)
    table = pyarrow.Table.from_pylist(records)
    flat = [{key: json.dumps(value) if isinstance(value, list) else value for key, value in r.items()} for r in records]
    frame = pandas.DataFrame(flat)

    dataset.to_json(folder / "a.jsonl")
    yield folder / "a.jsonl"
    (folder / "array").mkdir()
    (folder / "array/data.json").write_text(json.dumps(records, indent=2))
    (folder / "array/dataset_info.json").write_text(json.dumps({"data": {"file_name": "data.json"}}, indent=2))
    yield folder / "array"

    frame.to_csv(folder / "a.csv")
    frame.to_csv(folder / "a.tsv.gz", sep="\t", index=False)
    frame.to_csv(folder / "excel.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv(folder / "unicode.tsv", sep="\t", index=False, encoding="utf-16")
    dataset.to_parquet(folder / "a.parquet")
    (folder / "a.parquet.gz").write_bytes(gzip.compress((folder / "a.parquet").read_bytes()))
    pyarrow.feather.write_feather(table, folder / "lz4.feather", chunksize=7)
    pyarrow.feather.write_feather(table, folder / "zstd.arrow", compression="zstd")
    for name in "a.csv a.tsv.gz excel.csv unicode.tsv a.parquet a.parquet.gz lz4.feather zstd.arrow".split():
        yield folder / name

    dataset.save_to_disk(folder / "saved", num_shards=3)
    # This leaves a cache file of the same rows in the folder.
    datasets.load_from_disk(folder / "saved").map(lambda record: {"more": 1})
    yield folder / "saved"
    datasets.DatasetDict({"test": dataset.select(range(3)), "train": dataset}).save_to_disk(folder / "splits")
    yield folder / "splits"


def check_typed_columns(folder: Path) -> None:
    """JSON and map columns reach the template as objects. So do structs, without the nulls that fill them up."""
    messages = [
        {"role": "user", "content": "1?"},
        {"role": "assistant", "content": "One.", "tool_calls": [CALL]},
    ]
    tools = [{"name": "add"}, {"name": "sub", "hint": "less"}]
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls is defined }}\n{% endfor %}"
    (folder / "tokenizer.json").write_text(Path(sys.argv[2], "tokenizer.json").read_text())
    (folder / "chat_template.jinja").write_text(template)
    (folder / "a.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))

    def with_template(path: Path) -> str:
        return score(path, "--set", f"data.tokenizer={folder}", "--set", "run.seq_len=128")

    as_text = pyarrow.array([json.dumps(tool) for tool in tools], pyarrow.json_())
    columns = {
        "struct": pyarrow.array([tools]),
        "json": pyarrow.array([json.dumps(tools)], pyarrow.json_()),
        "json-items": pyarrow.ListArray.from_arrays([0, 2], as_text),
        "string": pyarrow.array([json.dumps(tools)]).dictionary_encode(),
        "map": pyarrow.array([tools], pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))),
    }
    expected = with_template(folder / "a.jsonl")
    for name, column in columns.items():
        table = pyarrow.table({"messages": [messages], "tools": column})
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
        pyarrow.feather.write_feather(table, folder / f"{name}.arrow")
        for extension in ["parquet", "arrow"]:
            assert with_template(folder / f"{name}.{extension}") == expected, (name, extension)


def check_token_arrays(folder: Path) -> None:
    IDS.astype("uint16").tofile(folder / "a.bin")
    expected = score(folder / "a.bin")
    for dtype in ["uint16", "int32", "uint32", "int64"]:
        numpy.save(folder / "numpy.npy", IDS.astype(dtype).reshape(-1, 20))
        IDS.astype(dtype).tofile(folder / "olmo.npy")
        IDS.astype(dtype).tofile(folder / "bare.bin")
        assert score(folder / "numpy.npy") == expected, dtype
        assert score(folder / "olmo.npy") == expected, dtype
        assert score(folder / "bare.bin", "--format", f"uint{dtype[-2:]}") == expected, dtype
    datasets.Dataset.from_dict({"input_ids": IDS.reshape(-1, 20)}).save_to_disk(folder / "saved")
    assert score(folder / "saved") == expected


def main() -> None:
    datasets.disable_progress_bars()
    for records in [DOCUMENTS, CONVERSATIONS, INSTRUCTIONS, TOKENIZED]:
        with tempfile.TemporaryDirectory() as folder:
            scores = {path.name: score(path) for path in saved(records, Path(folder))}
            assert len(set(scores.values())) == 1, scores
    for check in [check_typed_columns, check_token_arrays]:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))
    print(f"the same records give the same loss in {len(scores)} containers")


main()

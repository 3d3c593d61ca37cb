"""Compares the `ashloom` command with transformers on published models, there and back again.

usage: python round_trip.py ASHLOOM TEXT [--quick]

For each model it checks the token ids, the loss under two layouts, and 32 greedy tokens. SmolLM2 is then fine-tuned
on two ranks, exported, and loaded by transformers. Last come conversations through a real chat template.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

GPT2, SMOL, CHAT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, PROMPT = 64, "The quality of mercy is"


def ashloom(*arguments: object) -> str:
    return subprocess.run([options.ashloom, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def load(name: str) -> tuple[Any, Any]:
    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval(), AutoTokenizer.from_pretrained(name)


def assert_loss(name: str, data: Path, expected: float, *flags: object) -> None:
    got = json.loads(ashloom("eval", name, "--data", data, "--json", *flags))["loss"]
    print(f"{name} {' '.join(map(str, flags))}: loss {got:.6f}, transformers {expected:.6f}", flush=True)
    assert abs(got - expected) <= 1e-4


def compare(name: str, part: Path, layouts: list[str]) -> None:
    model, tokenizer = load(name)
    ashloom("prepare", options.text, "--tokenizer", name, "--out", folder / "ids", "--overwrite")
    ids = [*tokenizer(options.text.read_text(), verbose=False).input_ids, tokenizer.eos_token_id]
    assert numpy.fromfile(folder / "ids.bin", "<u2").tolist() == ids, f"{name}: the ids differ"

    samples = torch.tensor([*tokenizer(part.read_text(), verbose=False).input_ids, tokenizer.eos_token_id])
    samples = samples.unfold(0, LENGTH + 1, LENGTH)
    loss = torch.nn.functional.cross_entropy(model(samples[:, :-1]).logits.flatten(0, 1), samples[:, 1:].flatten())
    for layout in layouts:
        assert_loss(name, part, loss.item(), "--seq-len", LENGTH, "--batch", 4, *layout.split())

    prompt = tokenizer(PROMPT, return_tensors="pt")
    greedy = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt.input_ids.shape[1] :]
    got = ashloom("generate", name, "--prompt", PROMPT, "--max-tokens", 32, "--temperature", 0)
    assert got == tokenizer.decode(greedy, skip_special_tokens=True), got
    print(f"{name}: the same {len(ids)} ids, and the same {len(greedy)} greedy tokens: {got!r}", flush=True)


def fine_tune(part: Path) -> Path:
    run, exported = folder / "run", folder / "exported"
    sizes = ["--steps", 20, "--batch", 2, "--seq-len", LENGTH, "--lr", 1e-4, "--pp", 2]
    ashloom("train", "--model", SMOL, "--data", part, "--out", run, *sizes)
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, last = numpy.mean(losses[:5]), numpy.mean(losses[-5:])
    print(f"fine-tuning: a mean loss of {first:.3f} in the first five steps, and {last:.3f} in the last", flush=True)
    assert last < first
    ashloom("checkpoint", "export", run, "--to", exported)
    return exported


def converse() -> None:
    """Needs only the instruction-tuned model's tokenizer."""
    model, tokenizer = load(SMOL)[0], AutoTokenizer.from_pretrained(CHAT)
    turns = ["Say hi.", "Hi, café!", "Again,\nlouder. ", "\nHI 2025 🦀"]
    messages = [{"role": ["user", "assistant"][at % 2], "content": turn} for at, turn in enumerate(turns)]
    conversations, total, count = [messages, messages[:2]], 0.0, 0
    for conversation in conversations:
        ids = torch.tensor(tokenizer.apply_chat_template(conversation)["input_ids"])
        scores = model(ids[None]).logits[0].log_softmax(-1)
        for answer in range(1, len(conversation), 2):
            start = len(tokenizer.apply_chat_template(conversation[:answer], add_generation_prompt=True)["input_ids"])
            end = ids.tolist().index(tokenizer.eos_token_id, start) + 1
            total -= sum(scores[at - 1, ids[at]].item() for at in range(start, end))
            count += end - start
    data = folder / "chat.jsonl"
    data.write_text("".join(json.dumps({"messages": conversation}) + "\n" for conversation in conversations))
    assert_loss(SMOL, data, total / count, "--tokenizer", CHAT, "--seq-len", 128, "--batch", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ashloom")
    parser.add_argument("text", type=Path)
    parser.add_argument("--quick", action="store_true", help="leave out GPT-2, and score less text")
    options = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder = Path(name)
        part = folder / "part.txt"
        part.write_text(options.text.read_text()[: 1500 if options.quick else 8000])
        if not options.quick:
            compare(GPT2, part, ["", "--tp 2 --pp 2"])
        compare(SMOL, part, ["", "--tp 3 --pp 2"])
        compare(str(fine_tune(part)), part, [""])
        converse()

"""LoRA beside PEFT and DPO beside TRL, on SmolLM2-135M in f32, in alternating runs.

usage: tuning.py ASHLOOM [--rounds N] [--parts lora,dpo]

Each run is a process of its own, and its figure is the median step after one that warms up. Both sides see the
same batch in every step, and neither recomputes activations. It needs the packages peft, trl, accelerate and datasets.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS = 4
BATCH = 4
SEQ_LEN = 256
RANK = 16


def write_data(folder: Path) -> None:
    """Full sequences of random ids, and pairs with 40 to 80 words of prompt and 30 to 150 of each answer."""
    chance = random.Random(0)
    with (folder / "ids.jsonl").open("w") as file:
        print(json.dumps({"input_ids": [chance.randrange(49152) for _ in range(BATCH * SEQ_LEN + 1)]}), file=file)

    def words(fewest: int, most: int) -> str:
        common = ["the", "loom", "has", "a", "long", "thread", "and", "we", "make", "cloth"]
        return "".join(" " + chance.choice(common) for _ in range(chance.randint(fewest, most)))

    with (folder / "pairs.jsonl").open("w") as file:
        for _ in range(BATCH):
            print(
                json.dumps({"prompt": words(40, 80), "chosen": words(30, 150), "rejected": words(30, 150)}), file=file
            )


def peft_steps(folder: Path) -> list[float]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config).train()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    ids = torch.tensor(json.loads((folder / "ids.jsonl").read_text())["input_ids"][:-1]).view(BATCH, SEQ_LEN)

    seconds = []
    for _ in range(STEPS):
        started = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds


def trl_steps(folder: Path) -> list[float]:
    import datasets
    import transformers
    import trl

    class Timer(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds[-1] += time.perf_counter()

    seconds: list[float] = []
    arguments = trl.DPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        max_length=SEQ_LEN,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    pairs = datasets.Dataset.from_list([json.loads(line) for line in (folder / "pairs.jsonl").open()])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    trl.DPOTrainer(MODEL, args=arguments, train_dataset=pairs, processing_class=tokenizer, callbacks=[Timer()]).train()
    return seconds


def peak_mib(command: list[str], folder: Path) -> float:
    """Runs `command`, and returns its peak memory."""
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit((folder / "log").read_text())
    return usage.ru_maxrss / 1024


def own_run(ashloom: str, part: str, folder: Path, out: str) -> tuple[float, float]:
    """The seconds of a step, and the peak memory."""
    data = f"--data ids.jsonl --lora-rank {RANK}" if part == "lora" else "--data pairs.jsonl --lr 1e-6"
    flags = f"train --model {MODEL} {data} --out {out} --steps {STEPS} --batch {BATCH} --seq-len {SEQ_LEN}"
    memory = peak_mib([ashloom, *flags.split()], folder)
    steps = [json.loads(line) for line in (folder / out / "metrics.jsonl").open()]
    return statistics.median(steps[0]["tokens"] / step["tokens_per_second"] for step in steps[1:]), memory


def other_run(part: str, folder: Path) -> tuple[float, float]:
    memory = peak_mib([sys.executable, str(Path(__file__).resolve()), "-", "--child", part], folder)
    return statistics.median(json.loads((folder / "seconds.json").read_text())[1:]), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ashloom")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", default="lora,dpo")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        steps = peft_steps if options.child == "lora" else trl_steps
        Path("seconds.json").write_text(json.dumps(steps(Path.cwd())))
        return

    for part in options.parts.split(","):
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_data(folder)
                own_seconds, own_memory = own_run(str(Path(options.ashloom).resolve()), part, folder, "run")
                saved = sum(file.stat().st_size for file in folder.glob("run/checkpoints/step-*/*")) / 2**20
                seconds, memory = other_run(part, folder)
            print(f"  {part}: {own_seconds:.2f} s, {own_memory:.0f} MiB against {seconds:.2f} s, {memory:.0f} MiB")
            rounds.append((seconds / own_seconds, own_seconds, own_memory / memory, own_memory))
        speed, own_seconds, share, own_memory = map(statistics.median, zip(*rounds, strict=True))
        print(f"{part}: {speed:.2f}x ({own_seconds:.2f} s a step), memory {share:.2f}x ({own_memory:.0f} MiB)")
        print(f"{part}: a checkpoint of {saved:.0f} MiB")


if __name__ == "__main__":
    main()

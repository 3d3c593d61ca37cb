"""Training speed of a transformers model under PyTorch, as one JSON line.

The model has SDPA attention and f32 weights under autocast, and a step is forward, backward, clipping and fused AdamW.
The figure is the median step after the warm-up, which is when `--compile` does its work.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

WARM_UP_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="bf16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--wait", action="store_true", help="after the warm-up, time a round for each line of input")
    args = parser.parse_args()

    config = AutoConfig.for_model(**json.loads(args.config.read_text()), use_cache=False)
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
        tokens = torch.randint(config.vocab_size, (args.batch, args.seq_len))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward = torch.compile(model) if args.compile else model

    def step() -> float:
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
            loss = forward(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the GPU.
        return time.perf_counter() - start

    def report_round() -> None:
        seconds = statistics.median(step() for _ in range(args.steps))
        peak = torch.cuda.max_memory_allocated() if args.device == "cuda" else None
        if args.device == "cuda":
            # The other contestants run on the same GPU in between.
            torch.cuda.empty_cache()
        print(json.dumps({"tokens_per_second": tokens.numel() / seconds, "peak_memory": peak}), flush=True)

    for _ in range(WARM_UP_STEPS):
        step()
    report_round()
    if args.wait:
        for _ in sys.stdin:
            report_round()


if __name__ == "__main__":
    main()

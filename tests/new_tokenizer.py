"""Checks `ashloom tokenizer train` against the tokenizers package, and its model's export against transformers.

usage: new_tokenizer.py ASHLOOM TEXT_FILE, where the text is longer than a piece that Ashloom reads at a time.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

ASHLOOM = Path(sys.argv[1]).resolve()
TEXT_FILE = Path(sys.argv[2]).resolve()
VOCAB_SIZE = 1000


def ashloom(arguments: str) -> None:
    subprocess.run([ASHLOOM, *arguments.split()], check=True, stderr=subprocess.DEVNULL)


def reference_tokenizer(text: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def main() -> None:
    text = TEXT_FILE.read_text()
    assert len(text) > 10_000
    ashloom(f"tokenizer train {TEXT_FILE} --vocab-size {VOCAB_SIZE} --out tokenizer")
    reference = reference_tokenizer(text)
    own = json.loads(Path("tokenizer/tokenizer.json").read_text())
    assert own["model"]["merges"] == json.loads(reference.to_str())["model"]["merges"]

    ashloom(f"train --model llama-tiny --tokenizer tokenizer --data {TEXT_FILE} --out run --steps 1 --seq-len 16")
    ashloom("checkpoint export run --to exported")
    tokenizer = AutoTokenizer.from_pretrained("exported")
    model = AutoModelForCausalLM.from_pretrained("exported")
    assert tokenizer(text)["input_ids"] == reference.encode(text).ids
    assert tokenizer.eos_token == "<|endoftext|>"
    assert model.generation_config.eos_token_id in (tokenizer.eos_token_id, [tokenizer.eos_token_id])
    assert model.config.vocab_size == len(tokenizer) == VOCAB_SIZE

    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    print("the merges are those of the tokenizers package, and transformers loads the export")


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ["ASHLOOM_CACHE"] = "cache"
    main()

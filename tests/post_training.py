"""Checks adapters against PEFT, preference tuning against TRL, and distillation against plain PyTorch.

usage: python post_training.py ASHLOOM FIXTURES

Training is plain SGD on one batch that holds all the data, so a weight's change is its gradient.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy
import peft
import safetensors.torch
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

ASHLOOM = str(Path(sys.argv[1]).resolve())
FIXTURES = Path(sys.argv[2]).resolve()
IDS = torch.tensor(numpy.arange(16) ** 2 % 37)[None]
SGD = (
    "--set optim.name=sgd --set optim.schedule=constant --set optim.warmup=0 "
    "--set optim.clip=0 --set optim.weight_decay=0"
)
ON_IDS = f"--data ids.bin --seq-len 15 --batch 1 --steps 1 --lr 1 {SGD}"

Tensors = dict[str, torch.Tensor]


def ashloom(arguments: str, status: int = 0) -> str:
    result = subprocess.run([ASHLOOM, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == status, (arguments, result.stderr)
    return result.stderr if status else result.stdout


def load(folder: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    ).eval()


def assert_close(got: torch.Tensor, expected: torch.Tensor, what: object, tolerance: float = 1e-4) -> None:
    error = (got - expected).norm().item()
    assert expected.norm() > 0 and error <= tolerance * expected.norm(), (what, error, expected.norm())


def assert_same_changes(got: Tensors, expected: Tensors, before: Tensors) -> None:
    assert got.keys() == expected.keys(), got.keys() ^ expected.keys()
    for name, start in before.items():
        assert_close(got[name] - start, expected[name] - start, name, 1e-3)


def assert_same_loss(model: Any, own_model: str) -> None:
    loss = json.loads(ashloom(f"eval {own_model} --data ids.bin --seq-len 15 --json"))["loss"]
    expected = torch.nn.functional.cross_entropy(model.eval()(IDS).logits[0, :-1], IDS[0, 1:]).item()
    assert abs(loss - expected) < 1e-5 * expected, (own_model, loss, expected)


def weights(model: Any) -> Tensors:
    return {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}


def adapted(base: Path | str, folder: str, **settings: Any) -> Any:
    """A PEFT model in which every trained tensor matters, saved in `folder`."""
    torch.manual_seed(1)
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param += 0.05 * torch.randn_like(param)
    model.save_pretrained(folder)
    return model.eval()


def adapters_come_from_peft_train_alike_and_go_back() -> None:
    """Cases L3 and L4 are among these."""
    overrides = {"rank_pattern": {"v_proj": 2, "layers.1.self_attn.*": 3}, "alpha_pattern": {r"1\.mlp\.up_proj": 5}}
    cases: list[tuple[str, dict[str, Any], str]] = [
        ("llama", {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}, "--tp 2"),
        ("llama", {"r": 16, "lora_alpha": 32, "use_rslora": True, "target_modules": "all-linear", **overrides}, ""),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, ""),
        ("llama", {"target_modules": r".*1\.mlp\..*_proj", "modules_to_save": ["embed_tokens", "lm_head", "norm"]}, ""),
        ("gpt2", {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": True}, "--tp 2 --pp 2"),
        ("qwen2", {"r": 4, "target_modules": ["k_proj", "o_proj"], "bias": "all"}, ""),
        ("gpt-neox", {"r": 4, "target_modules": "all-linear"}, "--tp 2"),
        ("gemma3", {"r": 4, "target_modules": ["q_proj", "lm_head"]}, ""),
        ("qwen3-moe", {"r": 4, "target_modules": ["q_proj", "v_proj"]}, "--set model.router_aux_loss_coef=0"),
    ]
    for number, (family, settings, flags) in enumerate(cases):
        folder = f"peft-{number}"
        model = adapted(FIXTURES / family, folder, **settings)
        assert_same_loss(model, folder)
        ashloom(f"checkpoint export {folder} --to {folder}-merged --dtype f32")
        assert_close(load(f"{folder}-merged")(IDS).logits, model(IDS).logits, (number, "merged"))

        no_dropout = "--set model.attn_pdrop=0 --set model.resid_pdrop=0 --set model.embd_pdrop=0"
        ashloom(f"train --model {folder} --out {folder}-run {ON_IDS} {flags} {no_dropout if family == 'gpt2' else ''}")
        ashloom(f"checkpoint export {folder}-run --adapter --to {folder}-back")
        before = weights(model)
        torch.nn.functional.cross_entropy(model(IDS).logits[0, :-1], IDS[0, 1:]).backward()
        torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=1).step()

        back = peft.PeftModel.from_pretrained(load(FIXTURES / family), f"{folder}-back", is_trainable=True).eval()
        assert_same_changes(weights(back), weights(model), before)
        assert_same_loss(back, f"{folder}-run")


def new_adapters_go_to_peft() -> None:
    for family, flags in [
        ("llama", "--set lora.rslora=true --set lora.dropout=0.1"),
        ("gpt2", "--set lora.train_whole=wte"),
        ("gemma2", "--set lora.train_whole=norm"),
        ("deepseek-v3", ""),
        ("qwen3.5", ""),
    ]:
        ashloom(
            f"train --model {FIXTURES / family} --out new-{family} --lora-rank 4 {ON_IDS} --set run.steps=2 {flags}"
        )
        ashloom(f"checkpoint export new-{family} --adapter --to new-{family}-peft")
        model = peft.PeftModel.from_pretrained(load(FIXTURES / family), f"new-{family}-peft").eval()
        assert not torch.allclose(model(IDS).logits, load(FIXTURES / family)(IDS).logits, atol=1e-2)
        assert_same_loss(model, f"new-{family}")
        assert_same_loss(model, f"new-{family}-peft")
        ashloom(f"checkpoint export new-{family} --to new-{family}-merged --dtype f32")
        assert_close(load(f"new-{family}-merged")(IDS).logits, model(IDS).logits, family)


def a_bf16_adapter_is_read_by_its_own_type() -> None:
    """Case L5, from a file of `torch.save`."""
    adapted(FIXTURES / "llama", "narrow", target_modules="all-linear")
    tensors = safetensors.torch.load_file("narrow/adapter_model.safetensors")
    os.remove("narrow/adapter_model.safetensors")
    torch.save({name: tensor.bfloat16() for name, tensor in tensors.items()}, "narrow/adapter_model.bin")
    model = peft.PeftModel.from_pretrained(load(FIXTURES / "llama"), "narrow").eval()
    assert_same_loss(model, "narrow")
    ashloom("checkpoint export narrow --to narrow-merged --dtype f32")
    assert_close(load("narrow-merged")(IDS).logits, model(IDS).logits, "merged")


def what_would_differ_from_peft_is_refused() -> None:
    cases: list[tuple[str, dict[str, Any], str]] = [
        ("llama", {"use_dora": True}, "`use_dora`"),
        ("llama", {"init_lora_weights": "pissa"}, "`init_lora_weights`"),
        ("llama", {"lora_bias": True}, "`lora_bias`"),
        ("llama", {"trainable_token_indices": [1]}, "`trainable_token_indices`"),
        ("llama", {"target_modules": ["embed_tokens"]}, "not implemented"),
        ("gemma3", {"modules_to_save": ["embed_tokens"]}, "which the base ties"),
    ]
    for family, settings, expected in cases:
        with tempfile.TemporaryDirectory() as folder:
            adapted(FIXTURES / family, folder, **{"target_modules": ["q_proj"], **settings})
            message = ashloom(f"eval {folder} --data ids.bin --seq-len 15", 2)
            assert expected in message, (settings, message)


def with_tokenizer(folder: str, name: str, seed: int, width: int = 32) -> Any:
    """Saves a small Llama with one of the fixtures' tokenizers, which it returns."""
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "text" / name)
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def dpo_follows_trl() -> None:
    """With cases D2, D4, D5 and D8. The adapters have dropout, which neither trainer applies."""

    def turn(role: str, content: str) -> dict[str, str]:
        return {"role": role, "content": content}

    texts = [
        ("The loom ", "there weaves cloth", "the end"),
        (
            "What is it?",
            " A loom, and a long answer that goes on past the limit of the sequence, on and on and on",
            " No",
        ),
        ("Say", " yes", " yes and no"),
        ("In the morning", " we weave</s>", " they sleep"),
    ]
    plain: list[dict[str, Any]] = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in texts]
    implicit = [
        {"chosen": f"Human: {p} Bot: {a}", "rejected": f"Human: {p} Bot: {b}"}
        for p, a, b in [
            ("Hi", "hello", "go away"),
            ("Why?", "because it is", "because of you"),
            ("A", "b", "c"),
            ("So", "yes", "no"),
        ]
    ]
    chat = [
        {"prompt": [turn("user", p)], "chosen": [turn("assistant", c)], "rejected": [turn("assistant", r)]}
        for p, c, r in texts
    ]
    whole = [
        {key: [turn("user", p), turn("assistant", a)] for key, a in [("chosen", c), ("rejected", r)]}
        for p, c, r in texts
    ]
    with_prompt = [{**record, "prompt": p} for record, (p, _, _) in zip(whole, texts, strict=True)]

    cases: list[tuple[str, list[dict[str, Any]], list[dict[str, Any]], bool, str]] = [
        ("byte-level", plain, plain, False, "--micro-batch 1"),
        ("metaspace", plain, plain, True, "--dp 2 --zero 3"),
        ("byte-level", implicit, implicit, False, "--cp 2"),
        ("byte-level", chat, chat, True, "--tp 2 --pp 2"),
        ("prepended", with_prompt, whole, False, ""),
    ]
    for number, (tokenizer_name, records, for_trl, has_adapter, flags) in enumerate(cases):
        base = start = f"dpo-{number}"
        tokenizer = with_tokenizer(base, tokenizer_name, number)
        model = load(base)
        if has_adapter:
            start = f"{base}-adapter"
            adapted(base, start, r=4, target_modules="all-linear", lora_dropout=0.3)
            model = peft.PeftModel.from_pretrained(model, start, is_trainable=True)
        before = weights(model)

        arguments = trl.DPOConfig(
            output_dir=f"{base}-trl",
            max_steps=4,
            per_device_train_batch_size=4,
            learning_rate=0.05,
            lr_scheduler_type="constant",
            optim="sgd",
            max_grad_norm=0,
            beta=0.2,
            max_length=48,
            bf16=False,
            use_cpu=True,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.DPOTrainer(
            model,
            ref_model=None if has_adapter else load(base),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(for_trl),
            processing_class=tokenizer,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

        Path(f"{base}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        ashloom(
            f"train --model {start} --data {base}.jsonl --out {base}-run --steps 4 --batch 4 --seq-len 48 --lr 0.05 "
            f"--set dpo.beta=0.2 {SGD} {flags}"
        )
        own_steps = [json.loads(line) for line in Path(f"{base}-run/metrics.jsonl").read_text().splitlines()]
        for own, theirs in zip(own_steps, trainer.state.log_history[:4], strict=True):
            keys = ["loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]
            for key in keys + ["rewards/accuracies"] * (own["step"] > 1):
                assert abs(own[key] - theirs[key]) < 1e-4 * max(1, abs(theirs[key])), (number, key, own, theirs)
        assert own_steps[-1]["loss"] < 0.69

        ashloom(f"checkpoint export {base}-run --to {base}-back {'--adapter' if has_adapter else ''}")
        back = (
            peft.PeftModel.from_pretrained(load(base), f"{base}-back", is_trainable=True)
            if has_adapter
            else load(f"{base}-back")
        )
        trained = {name: value for name, value in weights(model).items() if name in before}
        assert_same_changes(weights(back), trained, before)


def distillation_follows_pytorch() -> None:
    with_tokenizer("teacher", "byte-level", 1, width=48)
    with_tokenizer("student", "byte-level", 2, width=16)
    cases = [
        (Path("student"), Path("teacher"), 2.0, 0.25, "--tp 2 --pp 2"),
        (Path("student"), Path("teacher"), 1.0, 0.0, ""),
        # Gemma 2 caps its logits.
        (FIXTURES / "gemma2", FIXTURES / "qwen3-moe", 0.5, 0.5, "--cp 2 --zero 3"),
        (FIXTURES / "llama", FIXTURES / "gemma2", 3.0, 0.0, "--tp 2"),
    ]
    for number, (student_folder, teacher_folder, temperature, hard_weight, flags) in enumerate(cases):
        student = load(student_folder)
        before = weights(student)
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        with torch.no_grad():
            soft_targets = (load(teacher_folder)(IDS).logits[0, :-1] / temperature).softmax(-1)

        losses = []
        for _ in range(3):
            logits = student(IDS).logits[0, :-1]
            log_probs = (logits / temperature).log_softmax(-1)
            soft = torch.nn.functional.kl_div(log_probs, soft_targets, reduction="batchmean") * temperature**2
            loss = (1 - hard_weight) * soft + hard_weight * torch.nn.functional.cross_entropy(logits, IDS[0, 1:])
            losses.append(loss.item())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        run = f"distilled-{number}"
        ashloom(
            f"train --model {student_folder} --teacher {teacher_folder} --out {run} {ON_IDS} --set run.steps=3 "
            f"--set optim.lr=0.1 --set distill.temperature={temperature} "
            f"--set distill.hard_weight={hard_weight} {flags}"
        )
        own_losses = [json.loads(line)["loss"] for line in Path(f"{run}/metrics.jsonl").read_text().splitlines()]
        assert_close(torch.tensor(own_losses), torch.tensor(losses), number)
        ashloom(f"checkpoint export {run} --to {run}-back --dtype f32")
        assert_same_changes(weights(load(f"{run}-back")), weights(student), before)


CHECKS = [
    adapters_come_from_peft_train_alike_and_go_back,
    new_adapters_go_to_peft,
    a_bf16_adapter_is_read_by_its_own_type,
    what_would_differ_from_peft_is_refused,
    dpo_follows_trl,
    distillation_follows_pytorch,
]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
for check in CHECKS:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        IDS.numpy().astype("uint16").tofile("ids.bin")
        check()
        print("ok:", check.__name__.replace("_", " "))

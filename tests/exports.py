"""Checks weights and tokenizers that go between PyTorch and Ashloom, in the forms that have gone wrong.

usage: python exports.py ASHLOOM FIXTURES
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

ASHLOOM = str(Path(sys.argv[1]).resolve())
FIXTURES = Path(sys.argv[2]).resolve()
TOKENIZER = FIXTURES / "text/byte-level"
IDS = numpy.arange(16) ** 2 % 37
TEXT = "In 2025 it's 1234 looms,\n\n  café"

Tensors = dict[str, torch.Tensor]


def ashloom(arguments: str, status: int = 0) -> str:
    result = subprocess.run([ASHLOOM, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == status, (arguments, result.stderr)
    return result.stderr if status else result.stdout


def own_loss(model: str) -> float:
    IDS.astype("uint16").tofile("ids.bin")
    return float(json.loads(ashloom(f"eval {model} --data ids.bin --seq-len 15 --json"))["loss"])


def assert_same_loss(model: Any, own_model: str) -> None:
    ids = torch.tensor(IDS)[None]
    with torch.no_grad():
        expected = model.eval()(ids, labels=ids).loss.item()
    assert abs(own_loss(own_model) - expected) < 1e-5 * expected, own_model


def load(folder: Path | str, **options: Any) -> Any:
    """The default attention ignores Gemma 2's soft cap, and the default experts need wider ones than the fixtures'."""
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", **options
    )


def assert_same_greedy_tokens(model: Any, own_model: str) -> None:
    """With a tokenizer whose words are the numbers of the ids."""
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(37)}, "0"))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[ ,]"), "removed")
    numbers.save("numbers.json")
    text = ashloom(f"generate {own_model} --tokenizer numbers.json --prompt 1,4,9 --temperature 0 --max-tokens 12")
    expected = model.generate(torch.tensor([[1, 4, 9]]), max_new_tokens=12, do_sample=False)[0, 3:]
    assert [int(word) for word in text.replace(",", " ").split()][-12:] == expected.tolist(), own_model


def own_ids(text: str, tokenizer: Path | str) -> list[int]:
    """Without the token that ends the document."""
    Path("text.txt").write_text(text)
    ashloom(f"prepare text.txt --tokenizer {tokenizer} --out tokens --overwrite --end-of-text 0")
    return [int(id) for id in numpy.fromfile("tokens.bin", "uint16")[:-1]]


def wrapped_and_tied_weights_load() -> None:
    for name in ["llama", "gpt2"]:
        model = AutoModelForCausalLM.from_pretrained(FIXTURES / name)
        model.config.save_pretrained(name)
        compiled: Any = torch.compile(model)
        for wrapped in [model, compiled, torch.nn.DataParallel(compiled)]:
            safetensors.torch.save_model(wrapped, f"{name}/model.safetensors")
            assert_same_loss(model, name)


def files_of_torch_save_load() -> None:
    for name, dtype in [("llama", torch.float32), ("gpt2", torch.bfloat16), ("qwen3", torch.float16)]:
        model = AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=dtype)
        model.config.save_pretrained(name)
        state = model.state_dict()
        # These are views of one storage, as in a flat buffer.
        pieces = torch.cat([tensor.flatten() for tensor in state.values()]).split([t.numel() for t in state.values()])
        views = {key: piece.view_as(tensor) for (key, tensor), piece in zip(state.items(), pieces, strict=True)}
        reference = AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=dtype).float()
        for saved, protocol in [
            (state, 2),
            ({"model": views, "step": 3, "lr": 0.1}, 4),
            (dict(model.named_parameters()), 2),
        ]:
            torch.save(saved, f"{name}/pytorch_model.bin", pickle_protocol=protocol)
            assert_same_loss(reference, name)

    weights = Path("qwen3/pytorch_model.bin")
    whole = weights.read_bytes()
    torch.save({key: tensor.t().contiguous().t() for key, tensor in state.items()}, weights)
    assert "no plain, contiguous tensor" in ashloom("checkpoint verify qwen3", status=2)
    weights.write_bytes(whole[: len(whole) // 2])
    assert "cut short" in ashloom("checkpoint verify qwen3", status=2)


def a_vocabulary_grows_by_the_mean_row() -> None:
    for name in ["llama", "gpt2", "qwen3"]:
        model = AutoModelForCausalLM.from_pretrained(FIXTURES / name)
        old_size = model.config.vocab_size
        model.resize_token_embeddings(old_size + 30, mean_resizing=False)
        for layer in [model.get_input_embeddings(), model.get_output_embeddings()]:
            layer.weight.data[old_size:] = layer.weight.data[:old_size].mean(0)
        for layout in ["", "--tp 2 --pp 2", "--dp 3 --zero 3"]:
            assert_same_loss(model, f"{FIXTURES / name} --set model.vocab_size={old_size + 30} {layout}")


def a_tuned_model_stops_at_the_end_of_its_turn() -> None:
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "the loom"}]
    Path("chat.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 8)
    base: Any = AutoTokenizer.from_pretrained(TOKENIZER)
    base.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    base.save_pretrained("base")
    model = "llama-tiny --set model.vocab_size=400 --set model.num_hidden_layers=1 --tokenizer base"
    ashloom(f"train --model {model} --data chat.jsonl --out run --steps 40 --batch 1 --seq-len 64 --lr 0.01")
    ashloom("checkpoint export run --to tuned")

    tokenizer: Any = AutoTokenizer.from_pretrained("tuned")
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
    tuned: Any = AutoModelForCausalLM.from_pretrained("tuned")
    answer = tuned.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).endswith("the loom<|end|>"), tokenizer.decode(answer)
    assert ashloom("generate run --chat --prompt Hi --temperature 0") == tokenizer.decode(answer[:-1])


def another_tokenizer_keeps_its_ids_and_its_end_token() -> None:
    shutil.copy(TOKENIZER / "tokenizer.json", "lone.json")
    for name in ["qwen2", "qwen3", "gpt2", "llama"]:
        for number, source in enumerate([TOKENIZER, FIXTURES / "text/metaspace", Path("lone.json")]):
            folder = f"{name}-{number}"
            ashloom(
                f"checkpoint export {FIXTURES / name} --set model.vocab_size=400 --tokenizer {source} --to {folder}"
            )
            tokenizer: Any = AutoTokenizer.from_pretrained(folder)
            assert tokenizer(TEXT)["input_ids"] == own_ids(TEXT, source), folder

    ashloom(f"checkpoint export gpt-tiny --set model.vocab_size=400 --tokenizer {TOKENIZER} --to fresh")
    model = AutoModelForCausalLM.from_pretrained("fresh")
    assert model.generation_config.eos_token_id == AutoTokenizer.from_pretrained("fresh").eos_token_id
    assert model.config.n_ctx == model.config.n_positions


def llama_2_gets_no_second_prefix() -> None:
    shutil.copytree(FIXTURES / "text/prepended", "llama2")
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    Path("llama2/tokenizer_config.json").write_text(json.dumps(settings))
    text = "the loom</s>the loom</s> and more"
    assert AutoTokenizer.from_pretrained("llama2")(text)["input_ids"] == own_ids(text, "llama2")


def a_width_that_the_heads_do_not_divide_loads() -> None:
    model = "llama-tiny --set model.hidden_size=30 --set model.head_dim=8 --set model.initializer_range=0.2"
    ashloom(f"checkpoint export {model} --to odd")
    assert_same_loss(AutoModelForCausalLM.from_pretrained("odd"), model)
    assert "no multiple" in ashloom(f"checkpoint export {model} --set model.mlp_bias=true --to biased", status=2)


def experts_go_both_ways_in_both_layouts() -> None:
    for name in ["mixtral", "qwen3-moe", "olmoe"]:
        model = load(FIXTURES / name)
        for flags, is_by_expert in [("", True), ("--fuse-experts", False)]:
            theirs, ours = f"theirs-{name}{flags}", f"ours-{name}{flags}"
            # transformers saves a model that it loaded in the layout that it found, and a fresh one as it is told.
            fresh: Any = AutoModelForCausalLM.from_config(model.config)
            fresh.load_state_dict(model.state_dict())
            fresh.save_pretrained(theirs, save_original_format=is_by_expert)
            assert_same_loss(model, f"{theirs} --dp 2 --tp 2 --ep 2 --zero 3")

            ashloom(f"checkpoint reshard {theirs} --to {theirs}-sharded --dp 2 --tp 2 --ep 2")
            ashloom(f"checkpoint export {theirs}-sharded --to {ours} {flags}")
            expected = safetensors.torch.load_file(f"{theirs}/model.safetensors")
            exported = safetensors.torch.load_file(next(Path(ours).glob("*.safetensors")))
            assert exported.keys() == expected.keys(), exported.keys() ^ expected.keys()
            assert all(torch.equal(exported[key], expected[key]) for key in expected), ours
            assert_same_loss(load(ours), theirs)

    preset = "moe-tiny --set model.initializer_range=0.1"
    ashloom(f"checkpoint export {preset} --to fresh")
    assert_same_loss(AutoModelForCausalLM.from_pretrained("fresh"), preset)


def further_families_export_and_read_older_configurations() -> None:
    for name in ["gemma2", "gemma3", "olmo2", "gpt-neox", "deepseek-v3", "gpt-oss", "qwen3.5", "qwen3.5-moe"]:
        ashloom(f"checkpoint reshard {FIXTURES / name} --to {name}-sharded --tp 2 --pp 2")
        ashloom(f"checkpoint export {name}-sharded --to {name}")
        assert_same_loss(load(name), str(FIXTURES / name))
        assert_same_greedy_tokens(load(name), name)

    # As these models were published, before transformers 5.
    gemma3 = {"rope_theta": 50.0, "rope_local_base_freq": 5.0, "sliding_window_pattern": 2}
    older: dict[str, dict[str, Any]] = {
        "gemma2": {"rope_theta": 50.0},
        "gemma3": {**gemma3, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        "olmo2": {"rope_theta": 50.0, "rope_scaling": None},
        "gpt-neox": {"rotary_emb_base": 50, "use_parallel_residual": False, "hidden_act": "gelu_fast"},
        "deepseek-v3": {"rope_theta": 50.0, "rope_interleave": False, "norm_topk_prob": False},
        "gpt-oss": {"rope_theta": 50.0, "sliding_window": 3},
        "qwen3.5": {"rope_theta": 50.0, "full_attention_interval": 2},
        "qwen3.5-moe": {"partial_rotary_factor": 0.75, "full_attention_interval": 2},
    }
    for name, settings in older.items():
        file = Path(name, "config.json")
        config = json.loads(file.read_text())
        config = {key: value for key, value in config.items() if key not in ("rope_parameters", "layer_types")}
        file.write_text(json.dumps(config | settings))
        assert_same_loss(load(name), name)

        # transformers' defaults are the sizes of a published model.
        default = transformers.AutoConfig.for_model(config["model_type"])
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(default)
        # The routers' biases are buffers in transformers, and parameters here.
        biases = [buffer for key, buffer in model.named_buffers() if key.endswith("e_score_correction_bias")]
        expected = model.num_parameters() + sum(bias.numel() for bias in biases)
        Path("default.json").write_text(json.dumps({"model_type": config["model_type"]}))
        plan = json.loads(ashloom("plan --model default.json --ranks 8 --memory 80GiB --json"))
        assert plan["parameters"] == expected, name


def a_multimodal_model_opens_as_its_text_part() -> None:
    siglip = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    qwen = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 16}
    for name, model_type, vision in [
        ("gemma3", "gemma3", siglip),
        ("qwen3.5", "qwen3_5", qwen),
        ("qwen3.5-moe", "qwen3_5_moe", qwen),
    ]:
        text = load(FIXTURES / name)
        tied = text.config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
        )
        whole: Any = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
        whole.model.language_model.load_state_dict(text.model.state_dict())
        whole.lm_head.load_state_dict(text.lm_head.state_dict())
        for is_original in [True, False]:
            folder = f"{name}-{is_original}"
            whole.save_pretrained(folder, save_original_format=is_original)
            assert_same_loss(whole, f"{folder} --tp 2")
        ashloom(f"checkpoint export {folder} --to {name}-text")
        assert_same_loss(load(f"{name}-text"), folder)


def quantized_copy(model: Any, folder: str, settings: Any, quantize: Callable[[str, torch.Tensor], Tensors]) -> None:
    model.save_pretrained(folder)
    file = Path(folder, "model.safetensors")
    parts = [quantize(name, tensor) for name, tensor in safetensors.torch.load_file(file).items()]
    safetensors.torch.save_file({name: tensor for part in parts for name, tensor in part.items()}, file)
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def assert_widened(folder: str, expected: Any) -> None:
    """The same bits, whether the tensors are read whole or in the windows of a layout."""
    for number, layout in enumerate(["", "--dp 3 --tp 2 --ep 3 --zero 3"]):
        frozen = "--set optim.lr=0 --steps 1 --batch 3 --seq-len 4"
        IDS.astype("uint16").tofile("ids.bin")
        ashloom(f"train --model {folder} --data ids.bin --out {folder}-run{number} {frozen} {layout}")
        ashloom(f"checkpoint export {folder}-run{number} --to {folder}-{number}")
        assert "quantization_config" not in Path(f"{folder}-{number}/config.json").read_text()
        widened = load(f"{folder}-{number}").state_dict()
        assert all(torch.equal(widened[name], tensor) for name, tensor in expected.state_dict().items()), folder


def fp8_is_widened() -> None:
    def quantizer(rows: int, cols: int) -> Callable[[str, torch.Tensor], Tensors]:
        def quantize(name: str, tensor: torch.Tensor) -> Tensors:
            if "proj" not in name or tensor.dim() != 2:
                return {name: tensor}
            codes = torch.randint(256, tensor.shape, dtype=torch.uint8)
            codes[codes % 128 == 127] = 0  # These are NaN.
            scales = torch.rand(-(-tensor.shape[0] // rows), -(-tensor.shape[1] // cols)) / 200
            return {name: codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

        return quantize

    config = transformers.AutoConfig.from_pretrained(FIXTURES / "deepseek-v3")
    config.update({"intermediate_size": 24, "q_lora_rank": 8, "kv_lora_rank": 8})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 2]}
    quantized_copy(AutoModelForCausalLM.from_config(config), "even", settings, quantizer(4, 2))
    assert_widened("even", load("even", dtype=torch.float32))

    # DeepSeek-V3 has 576 rows in blocks of 128. transformers cannot widen those, so this follows its kernels.
    uneven = settings | {"weight_block_size": [5, 3]}
    quantized_copy(load(FIXTURES / "deepseek-v3"), "uneven", uneven, quantizer(5, 3))
    tensors = safetensors.torch.load_file("uneven/model.safetensors")
    for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]:
        scales = tensors.pop(f"{name}_scale_inv").repeat_interleave(5, 0).repeat_interleave(3, 1)
        tensors[name] = tensors[name].float() * scales[: tensors[name].shape[0], : tensors[name].shape[1]]
    shutil.copytree(FIXTURES / "deepseek-v3", "by-hand")
    safetensors.torch.save_file(tensors, "by-hand/model.safetensors")
    assert_widened("uneven", load("by-hand"))

    shutil.copy("even/model.safetensors", "uneven")
    assert "weight_block_size" in ashloom("checkpoint verify uneven", status=2)


def mxfp4_is_widened() -> None:
    def quantize(name: str, tensor: torch.Tensor) -> Tensors:
        if not name.endswith("_proj"):
            return {name: tensor}
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    config = transformers.AutoConfig.from_pretrained(FIXTURES / "gpt-oss")
    config.update({"hidden_size": 64, "intermediate_size": 96})
    quantized_copy(AutoModelForCausalLM.from_config(config), "packed", {"quant_method": "mxfp4"}, quantize)
    widen = transformers.Mxfp4Config(dequantize=True)
    assert_widened("packed", load("packed", dtype=torch.float32, quantization_config=widen))


def the_output_of_transformers_is_not_overwritten() -> None:
    AutoModelForCausalLM.from_pretrained(FIXTURES / "llama").save_pretrained("theirs", max_shard_size="20KB")
    assert "in the way" in ashloom("checkpoint export llama-tiny --to theirs --overwrite", status=2)


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
for check in [
    wrapped_and_tied_weights_load,
    files_of_torch_save_load,
    a_vocabulary_grows_by_the_mean_row,
    a_tuned_model_stops_at_the_end_of_its_turn,
    another_tokenizer_keeps_its_ids_and_its_end_token,
    llama_2_gets_no_second_prefix,
    a_width_that_the_heads_do_not_divide_loads,
    experts_go_both_ways_in_both_layouts,
    further_families_export_and_read_older_configurations,
    a_multimodal_model_opens_as_its_text_part,
    fp8_is_widened,
    mxfp4_is_widened,
    the_output_of_transformers_is_not_overwritten,
]:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        check()
        print("ok:", check.__name__.replace("_", " "))

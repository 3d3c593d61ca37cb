//! Bad flags, keys, files and layouts: one message each, with status 2, before any work.

use crate::command::Workspace;

#[test]
fn bad_input_gets_one_clear_message_and_leaves_nothing() {
    let workspace = Workspace::new();
    let files: [(&str, &[u8]); 13] = [
        ("typo.toml", b"[optim]\nwieght_decay = 0.1\n"),
        ("broken.toml", b"[run]\nsteps = = 3\n"),
        ("flat.toml", b"steps = 3\n"),
        ("empty.txt", b""),
        ("latin.txt", b"fine\ncaf\xe9 au lait"),
        ("odd.bin", b"abc"),
        ("large-ids.bin", &[0xff; 200]),
        ("nothing/.hidden", b"text"),
        ("broken.json", b"{\"model_type\": \"llama\",}"),
        ("bert.json", b"{\"model_type\": \"bert\"}"),
        (
            "typed.json",
            b"{\"model_type\": \"llama\", \"hidden_size\": \"wide\"}",
        ),
        (
            "rope.json",
            b"{\"model_type\": \"llama\", \"rope_scaling\": {\"type\": \"longrope\"}}",
        ),
        ("project/config.toml", b"# someone's own"),
    ];
    files
        .iter()
        .for_each(|(name, contents)| workspace.write(name, contents));
    let defaults = [
        ("--model", "llama-tiny"),
        ("--data", "text.txt"),
        ("--out", "run"),
        ("--seq-len", "16"),
    ];
    for (flags, expected) in [
        ("--stepz 3", "a similar argument exists: '--steps'"),
        ("--steps many", "invalid value 'many' for '--steps <N>'"),
        ("--steps 0", "run.steps (--steps) is 0; give 1 to"),
        ("--batch 0", "run.batch (--batch) is 0"),
        (
            "--batch 99999999999",
            "run.batch (--batch) is 99999999999; give 1 to",
        ),
        (
            "--lr -1",
            "optim.lr (--lr) is -1.0; give a number of at least 0",
        ),
        ("--lr nan", "optim.lr (--lr) is NaN"),
        (
            "--seq-len 5000",
            "is 5000; give 1 to 1024, the model's positions",
        ),
        (
            "--seq-len 1000",
            "the data has 750 tokens, and one sample needs 1001",
        ),
        ("--stop-after 0", "steps count from 1"),
        ("--threads 0", "threads, not 0"),
        ("--device gpu", "give cpu"),
        ("--device cuda:99", "cuda"),
        ("--graphs", "graphs cannot capture work on the CPU"),
        ("--set run.deadline_seconds=0", "at least 1"),
        ("--memory-budget lots", "such as 64MiB"),
        ("--trace missing/trace.json", "cannot write the trace"),
        ("--dp 0", "dp is 0; give at least 1"),
        (
            "--dp 5",
            "dp 5 cannot divide a batch of 12; use a batch that is a multiple of 5",
        ),
        ("--dp 600 --batch 600", "1 to 256 ranks"),
        (
            "--tp 3",
            "tp 3 cannot divide the model's 4 heads; use tp 1, 2 or 4",
        ),
        (
            "--pp 5",
            "pp 5 makes 5 chunks of the model's 4 blocks; use pp 4 or less",
        ),
        (
            "--pp 2 --schedule interleaved --batch 3",
            "a multiple of pp micro-batches",
        ),
        ("--zero 4", "use 0, 1, 2 or 3"),
        ("--micro-batch 5", "use 1, 2, 3, 4, 6 or 12"),
        ("--micro-batch 0", "use 1, 2, 3, 4, 6 or 12"),
        (
            "--tp 4 --sequence-parallel --seq-len 10",
            "use a multiple of 4",
        ),
        ("--set optim.name=adam", "did you mean `adamw`?"),
        (
            "--set optim.schedule=steps",
            "use one of: cosine, linear, wsd, constant",
        ),
        ("--set optim.betas=[0.9,1]", "optim.betas is 1.0"),
        (
            "--set optim.group=[{pattern='mlp'}]",
            "the pattern `mlp` of an optim.group matches no parameter",
        ),
        (
            "--set optim.group=[{pattern='*',frozen=true}]",
            "every parameter is frozen",
        ),
        ("--set data.validation=1", "data.validation is 1.0"),
        (
            "--set data.validation=0.001",
            "the held-out data has 1 tokens",
        ),
        ("--set checkpoint.keep=0", "checkpoint.keep is 0"),
        ("--set model.hiden_size=64", "did you mean `hidden_size`?"),
        (
            "--set model.num_attention_heads=0",
            "`num_attention_heads` is 0",
        ),
        (
            "--set model.num_key_value_heads=3",
            "`num_key_value_heads` (3) must divide",
        ),
        (
            "--set model.num_hidden_layers=9999999999",
            "1 to 4096 blocks",
        ),
        ("--set model.vocab_size=300", "add --tokenizer bytes"),
        (
            "--set model.vocab_size=100 --tokenizer bytes",
            "the tokenizer has 256 ids and the model only 100",
        ),
        ("--tokenizer model.json", "is no tokenizer"),
        (
            "typo.toml",
            "typo.toml: there is no key `optim.wieght_decay`; did you mean `weight_decay`?",
        ),
        ("broken.toml", "broken.toml, line 2, is not valid TOML"),
        ("flat.toml", "there is no key `steps`; use one of: run,"),
        ("missing.toml", "missing.toml does not exist"),
        ("--data missing.txt", "missing.txt does not exist"),
        ("--data empty.txt", "the data has 0 tokens"),
        ("--data latin.txt", "latin.txt, line 2, is not valid UTF-8"),
        ("--data odd.bin", "odd.bin has 3 bytes"),
        (
            "--data large-ids.bin",
            "large-ids.bin holds token id 65535, outside the model's vocabulary of 256",
        ),
        ("--data nothing", "nothing holds no text or token files"),
        ("--model llama-tinny", "did you mean `llama-tiny`?"),
        ("--model nothing", "nothing holds no model"),
        ("--model broken.json", "broken.json is not valid JSON"),
        (
            "--model bert.json",
            "the model type `bert` is not implemented; use one of: deepseek_v3, gemma2",
        ),
        ("--model typed.json", "typed.json: `hidden_size` is wrong"),
        (
            "--model rope.json",
            "the rotary scaling \"longrope\" is not implemented",
        ),
        ("--out text.txt", "cannot use text.txt as the run folder"),
        ("--out project", "its config.toml would be replaced"),
        ("--resume-from nothing", "nothing is no checkpoint"),
    ] {
        let rest = defaults
            .iter()
            .filter(|(flag, _)| !flags.contains(flag))
            .map(|(flag, value)| format!(" {flag} {value}"));
        workspace.assert_refused(
            &format!("train {flags}{}", rest.collect::<String>()),
            expected,
        );
        assert!(
            !workspace.path("run").exists(),
            "`{flags}` left a run folder"
        );
    }
    for (arguments, expected) in [
        ("train --data text.txt --out run", "name one with --model"),
        ("train --model llama-tiny --out run", "with --data"),
        (
            "train --model llama-tiny --data text.txt",
            "name one with --out",
        ),
        ("eval llama-tiny", "with --data"),
        ("eval llama-tiny --data text.txt --tp 3", "use tp 1, 2 or 4"),
        (
            "generate llama-tiny --temperature -1",
            "the temperature must be",
        ),
        ("generate llama-tiny --top-p 0", "top-p must be"),
        (
            "generate missing/run",
            "neither a path that exists nor a preset",
        ),
    ] {
        workspace.assert_refused(arguments, expected);
    }
    assert_eq!(workspace.read("project/config.toml"), "# someone's own");
}

#[test]
fn copies_that_cannot_reach_each_other_refuse_to_train() {
    let mut workspace = Workspace::new();
    let mut launchers = vec![("RANK", "WORLD_SIZE")];
    if !cfg!(feature = "mpi") {
        launchers.extend([
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ]);
    }
    for (rank, size) in launchers {
        workspace.1 = vec![(rank, "1".into()), (size, "2".into())];
        workspace.assert_refused(
            "train --model llama-tiny --data text.txt --out run",
            "would each train alone",
        );
    }
    assert!(!workspace.path("run").exists());
}

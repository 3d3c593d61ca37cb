#!/usr/bin/env bash
# Trains each file of recipes/ for two steps, on the CPU, with a tiny model and without the network. That shows that
# its keys are accepted and work together, and nothing about how well it trains.
# usage: tests/recipes.sh ASHLOOM
set -euo pipefail
if [ $# != 1 ]; then
  echo "usage: tests/recipes.sh ASHLOOM" >&2
  exit 2
fi
ashloom=$(realpath "$(command -v "$1")")
repository=$(realpath "$(dirname "$0")/..")
tokenizer=$repository/tests/fixtures/text/byte-level
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export HF_HUB_OFFLINE=1 ASHLOOM_CACHE=$scratch/cache

# The data lies at the paths that the recipes name.
for name in web books short large; do
  # Sources must differ, since a run tells them apart by their contents.
  { echo "$name"; cat "$repository/README.md"; } >"$name.txt"
  "$ashloom" prepare "$name.txt" --tokenizer "$tokenizer" --out "tokens/$name" >log 2>&1 || { cat log >&2; exit 1; }
done
for n in $(seq 100); do
  printf '{"messages": [{"role": "user", "content": "%d?"}, {"role": "assistant", "content": "%d."}]}\n' "$n" "$n"
done >conversations.jsonl

# Stands in for SmolLM2, which is a Llama too, and whose config.json likewise has `rope_theta` at the top.
tiny_llama=(--model llama-tiny --set model.num_hidden_layers=1)

for recipe in "$repository"/recipes/*.toml; do
  name=$(basename "$recipe" .toml)
  case $name in
    gpt2-124m)
      shrink=(--batch 8 --set model.n_layer=1 --set model.n_embd=24 --set model.vocab_size=1024) ;;
    long-context)
      shrink=(--batch 4 "${tiny_llama[@]}") ;;
    chat)
      shrink=(--batch 2 "${tiny_llama[@]}" --set eval.sample_tokens=4) ;;
    sparse)
      shrink=(--batch 8 --dp 8 --set model.num_hidden_layers=1 --set model.hidden_size=16 --set model.head_dim=2
        --set model.moe_intermediate_size=4 --set model.vocab_size=1024) ;;
    *)
      echo "tests/recipes.sh does not know how to shrink recipes/$name.toml; add a case for it" >&2
      exit 1 ;;
  esac
  if ! "$ashloom" train "$recipe" --device cpu --tokenizer "$tokenizer" --steps 2 --seq-len 32 --micro-batch 1 \
    --set optim.warmup=1 --set data.validation=0.1 "${shrink[@]}" >result 2>log || ! grep -q '^step 2 .*val_loss' result
  then
    cat log result >&2
    echo "recipes/$name.toml failed" >&2
    exit 1
  fi
  echo "$name: $(cat result)"
done

#!/usr/bin/env bash
# SmolLM2-135M-Instruct on the three text tasks, at sizes that a CPU can finish. It shows that they run, not that they learn.
#     bench/pretrained.sh gtr     alfworld-text "$ALFWORLD_DATA"     a warm start and two GTR-Turbo iterations
#     bench/pretrained.sh distill search hotpot.json                 a briefly tuned teacher and two distillation steps
# Further arguments go to train.py, such as --sampler vllm.
set -euo pipefail
how=$1 out=runs/pretrained/$1-$2
common=(--task "$2" --data "$3" --model HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 16 --context 1400
    --token-budget 1400 --env-workers 1 --sft-batch 2 --sft-lr 1e-3)
loop=(--iterations 2 --epochs 1 --lr 1e-4 --max-new-tokens 40 --out "$out/run" "${@:4}")
if [ "$how" = gtr ]; then
    python train.py "${common[@]}" --sft-steps 24 --episodes 4 --minibatches 2 --temperature 0.7 --eval-episodes 2 "${loop[@]}"
else
    [ -d "$out/teacher" ] || python sft.py "${common[@]}" --sft-steps 8 --out "$out/teacher"
    python train.py "${common[@]}" --algo opd --teacher "$out/teacher" --sft-steps 0 --episodes 2 --eval-episodes 0 "${loop[@]}"
fi

#!/usr/bin/env bash
# Does the teacher help? Trains each arm for each seed from that seed's warm start, and draws the paired differences.
#     examples/compare.sh runs/night --task points24                 all further flags go to every run
#     SEEDS="1 2" RANKS=4 ONLY="ppo kl paper" examples/compare.sh runs/night --task points24
# If it is stopped, the same command goes on. Scripts with other SEEDS may share the folder, each on its own GPUs.
set -euo pipefail
root=$(dirname "$0")/.. out=$1
shift
declare -A ARMS=(  # the flags that not every arm takes, such as --beta, go here
    [ppo]="--guidance none"
    [kl]="--guidance kl"
    [static]="--guidance kl --teacher static"
    [paper]="--guidance kl --placement advantage --beta 1"
)
read -ra arms <<<"${ONLY:-ppo kl}"  # the first is the baseline
ranks=${RANKS:-$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')}
train=(python "$root/train.py")
[ "$ranks" = 1 ] || train=(torchrun --standalone --nproc_per_node="$ranks" "$root/train.py")

for seed in ${SEEDS:-1 2 3}; do
    start=()
    for arm in "${arms[@]}"; do  # the first arm makes the warm start, and the others take it
        # shellcheck disable=SC2086
        "${train[@]}" "$@" ${ARMS[$arm]} --seed "$seed" --eval-seed 0 "${start[@]}" --out "$out/$arm-$seed"
        start=(--from "$out/${arms[0]}-$seed")
    done
done

runs=()
for arm in "${arms[@]}"; do
    for metrics in "$out/$arm"-*/metrics.jsonl; do runs+=("$(dirname "$metrics")"); done
done
python "$root/report.py" "${runs[@]}" --out "$out/figure.pdf"

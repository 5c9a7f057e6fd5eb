#!/usr/bin/env bash
# Does the teacher help? Trains each experiment for each seed, from that seed's warm start, and draws
# the paired differences. All flags after the folder go to every run.
#
#     examples/compare.sh runs/night --task points24
#     SEEDS="1 2" RANKS=4 ONLY="ppo kl static" examples/compare.sh runs/night --task points24
#     ONLY=table examples/compare.sh runs/paper --task points24 --task-option taught=1 --task-option held_out=0
#
# If it is stopped, the same command resumes. Scripts with other SEEDS may share the folder.
set -euo pipefail
root=$(dirname "$0")/.. out=${1:?give the folder to write, and then the flags of train.py}
shift

paper="--repetition-penalty 1.2 --cosine-share 0.8333 --no-whole-episodes"
paper_kl="$paper --guidance kl --placement advantage --beta 1"
declare -A FLAGS=(
    # Under our recipe
    [ppo]="--guidance none"
    [kl]="--guidance kl"
    [static]="--guidance kl --teacher static"
    [paper]="--guidance kl --placement advantage --beta 1"
    # The rows of the paper's table
    [paper-ppo]="$paper --guidance none"
    [paper-kl]="$paper_kl"
    [paper-sft]="$paper --guidance sft"
    [paper-gtr]="$paper --guidance corrector --corrector ${CORRECTOR:-gpt-4o}"
    # Its ablations
    [paper-static]="$paper_kl --teacher static"
    [paper-linear]="$paper_kl --method linear"
    [paper-ema]="$paper_kl --weighting ema --ema-alpha 0.5"
    [paper-reply]="$paper_kl --scope reply"
    [paper-raw]="$paper_kl --estimator raw"
    [paper-abs]="$paper_kl --estimator abs"
    [paper-k3]="$paper_kl --estimator k3"
    [paper-forward]="$paper_kl --estimator forward"
    # Where its algorithm, and its code, differ from its equation
    [paper-reward]="$paper --guidance kl --placement reward --beta 1"
    [paper-token-clip]="$paper_kl --estimator token-clip"
    # The beta that this form needed in docs/results.md
    [paper-strong]="$paper --guidance kl --placement advantage --beta 100"
)
case ${ONLY:=ppo kl} in # the first is the baseline
    table) names=(paper-{ppo,kl,sft,gtr}) ;;
    ablations) names=(paper-{kl,static,linear,ema,reply,raw,abs,k3,forward,reward,token-clip,strong}) ;;
    *) read -ra names <<<"$ONLY" ;;
esac
for name in "${names[@]}"; do
    : "${FLAGS[$name]:?ONLY takes table, ablations, or some of: ${!FLAGS[*]}}"
done

ranks=${RANKS:-$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')}
train=(python "$root/train.py")
[ "$ranks" = 1 ] || train=(torchrun --standalone --nproc_per_node="$ranks" "$root/train.py")

for seed in ${SEEDS:-1 2 3}; do
    start=()
    for name in "${names[@]}"; do # the first makes the warm start, and the others take it
        # shellcheck disable=SC2086
        "${train[@]}" "$@" ${FLAGS[$name]} --seed "$seed" --eval-seed 0 "${start[@]}" --out "$out/$name-$seed"
        start=(--from "$out/${names[0]}-$seed")
    done
done

runs=()
for name in "${names[@]}"; do
    for metrics in "$out/$name"-[0-9]*/metrics.jsonl; do runs+=("$(dirname "$metrics")"); done
done
python "$root/report.py" "${runs[@]}" --out "$out/figure.pdf"

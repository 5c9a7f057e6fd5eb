#!/usr/bin/env bash
# One run on two nodes. Near its time limit it saves, and goes back into the queue. Submit it from the checkout:
#     sbatch examples/slurm.sh --task points24 --out runs/points24
# The checkout, its .venv and --out must be on a file system that the nodes share.
#SBATCH --job-name=gtr-turbo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun kills its ranks 30 seconds after a SIGTERM, unless it is told to give them longer.
srun .venv/bin/torchrun --nnodes="$SLURM_NNODES" --nproc_per_node="${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv_backend=c10d --rdzv_endpoint="$first_node:29500" --rdzv_id="$SLURM_JOB_ID" --shutdown-timeout=780 \
    train.py "$@" &
training=$!

save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # this reaches the ranks, and not this script
    wait "$training" || scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1
wait "$training"

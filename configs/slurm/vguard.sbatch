#!/bin/bash
# One model across the nodes of a job, on vLLM's mp backend, with a vguard on each node:
#   sbatch vguard.sbatch Qwen/Qwen3-235B-A22B --tensor-parallel-size 8 --pipeline-parallel-size 2
#SBATCH --job-name=vllm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

LEADER=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export LEADER

# Runs on each node. Every rank gets the same arguments, and all but the first are headless.
rank() {
    local role=(--nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --master-addr "$LEADER")
    if [ "$SLURM_NODEID" != 0 ]; then
        role+=(--headless)
    fi
    exec vguard --name "job$SLURM_JOB_ID-rank$SLURM_NODEID" serve "$@" "${role[@]}"
}

# A vguard exits with an error only when it gives up. The other ranks are of no use then, so the job ends.
exec srun --kill-on-bad-exit=1 --label bash -c "$(declare -f rank); rank \"\$@\"" rank "$@"

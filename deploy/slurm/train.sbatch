#!/bin/bash
# Runs a command as a gang, with one agent on each node:
#   sbatch --nodes 16 --gpus-per-node 8 deploy/slurm/train.sbatch --nproc-per-node gpu --max-restarts 3 train.py
# The command must resume from its checkpoint, since this script has the job requeued after a stop.
# The arguments are those of `rdzv run`. With RDZV_ENDPOINT set, the job uses that server, and RDZV_TOKEN.
# Otherwise the first node's agent runs one, with a random token.
#SBATCH --job-name=rdzv
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# Three minutes before the time limit, the agents are told to stop. Every process gets URG, and only they act on it.
#SBATCH --signal=URG@180
set -euo pipefail

if [ -z "${RDZV_ENDPOINT:-}" ]; then
    RDZV_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RDZV_TOKEN
fi

# srun gives its tasks' highest code, and one node that was stopped would hide how the job ended. So each notes its own.
codes=$(mktemp -d "$PWD/.rdzv-codes.XXXXXX")
trap 'rm -rf "$codes"' EXIT
# shellcheck disable=SC2016 # It is for each task's shell.
task='trap : TERM; "$@"; code=$?; touch "$0/$code"; exit $code'

# With MIN_NODES set, the job goes on while that many nodes are left. Slurm must then not end the step for a lost one.
code=0
srun --kill-on-bad-exit=0 --wait=0 --no-kill --cpus-per-task="$SLURM_CPUS_ON_NODE" sh -c "$task" "$codes" \
    rdzv run --nnodes "${MIN_NODES:-$SLURM_JOB_NUM_NODES}:$SLURM_JOB_NUM_NODES" \
    --stop-timeout 90 --final-exit-codes 42 "$@" || code=$?
for outcome in 0 1 42; do
    if [ -e "$codes/$outcome" ]; then code=$outcome; fi
done

# Another allocation helps after too few hosts (3), a lost server (4) or a stop (143). It does not help a job that has
# spent its restarts (1), or whose program has exited with 42 to say that it cannot work.
case $code in
3 | 4 | 143) [ "${SLURM_RESTART_COUNT:-0}" -ge "${MAX_REQUEUES:-10}" ] || scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$code"

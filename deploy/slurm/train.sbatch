#!/bin/bash
# Runs a command as a gang, with one agent on each node:
#   sbatch --nodes 16 --gpus-per-node 8 deploy/slurm/train.sbatch --nproc-per-node gpu -- python train.py
# The arguments are those of `rdzv run`. With RDZV_ENDPOINT set, the job uses that server, and RDZV_TOKEN.
# Otherwise it has a server of its own, on its first node.
#SBATCH --job-name=rdzv
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
set -euo pipefail

if [ -z "${RDZV_ENDPOINT:-}" ]; then
    RDZV_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RDZV_TOKEN
    # Slurm's own address for this node, since its name need not be in DNS.
    address=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    # A name may resolve to loopback on its own machine, as on Debian, so listen everywhere unless this is an address.
    [[ $address =~ ^[0-9.]+$|: ]] && host=$address || host=0.0.0.0
    exec 3< <(exec rdzv-server --host "$host" --port 0)
    server=$!
    trap 'kill "$server" 2>/dev/null || true' EXIT
    read -r _ _ listening <&3
    [[ $address != *:* ]] || address="[$address]"
    export RDZV_ENDPOINT=$address:${listening##*:}
    echo "rdzv-server is at $RDZV_ENDPOINT"
fi

# With MIN_NODES set, the job goes on while that many nodes are left. Slurm must then not end the step for a lost one.
srun --kill-on-bad-exit=0 --wait=0 --no-kill --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    rdzv run --nnodes "${MIN_NODES:-$SLURM_JOB_NUM_NODES}:$SLURM_JOB_NUM_NODES" "$@"

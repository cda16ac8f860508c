#!/bin/sh
# Open MPI on the hosts of a gang: rank 0 runs mpirun, which needs ssh to them, and the other workers just exit.
#   rdzv run --job JOB --endpoint HOST:29400 --nnodes 4 --nproc-per-node 8 -- sh open_mpi.sh python train.py
set -eu
[ "$RANK" = 0 ] || exit 0

hosts=$(mktemp)
trap 'rm "$hosts"' EXIT
rdzv hostfile >"$hosts"

# Without RANK, a bare rdzv.join() takes Open MPI's ranks.
unset RANK
mpirun --hostfile "$hosts" -x RDZV_ENDPOINT -x RDZV_JOB -x RDZV_GENERATION \
    ${RDZV_TOKEN:+-x RDZV_TOKEN} ${RDZV_INSECURE:+-x RDZV_INSECURE} "$@"

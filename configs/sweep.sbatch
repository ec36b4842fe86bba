#!/bin/bash
# Compares the nodes and then sweeps all their GPUs. Arguments go to `collbench sweep`:
#
#   sbatch --nodes 4 --gpus-per-node 8 configs/sweep.sbatch --engine nccl --sizes 1K..1G:x4
#
# With IMAGE set, it runs in that container through pyxis, and takes NCCL from there:
#
#   IMAGE=nvcr.io#nvidia/pytorch:25.09-py3 sbatch --nodes 4 --gpus-per-node 8 configs/sweep.sbatch --engine nccl
#
# A job that is requeued goes on where it stopped, if its first node sees the same folder.
#SBATCH --job-name=collbench
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=30
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# COLLBENCH names the binary if it is not on the PATH, and OUT the run folder.
collbench=$(realpath -e "$(command -v "${COLLBENCH:-collbench}")")
out=${OUT:-results/$SLURM_JOB_ID}

# srun hands this to every process, and nobody else has it.
COLLBENCH_TOKEN=$(head -c 16 /dev/urandom | base64)
export COLLBENCH_TOKEN

# One process drives all the GPUs of its node, so it needs all the cores.
launch=(srun --cpu-bind=none)
if [ -n "${IMAGE:-}" ]; then
  launch+=(--container-image="$IMAGE" --container-name=collbench --container-workdir="$PWD"
    --container-mounts="$collbench:$collbench:ro,$PWD:$PWD")
fi

# The sweep itself refuses the differences that would spoil its figures.
"${launch[@]}" "$collbench" doctor || true

# REQUIRE=cuda,rdma also refuses sockets, and an empty REQUIRE refuses nothing.
require=${REQUIRE-cuda}
"${launch[@]}" "$collbench" sweep ${require:+--require "$require"} --out "$out" --resume "$@"

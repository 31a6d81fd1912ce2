#!/bin/bash
# CPU nodes. `hvdtrain check config.yaml` says how many ranks would pay.
# With hvdtrain's environment active:  sbatch cpu-nodes.sbatch config.yaml [KEY=VALUE ...]
# Add your site's --account and --partition.
#SBATCH --job-name=hvdtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
# Three minutes before the limit, all ranks save and stop.
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
trap : USR1  # that signal is for the ranks, and must not end this script

# A failure ends the script here, so it is never requeued.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" hvdtrain "$@" device=cpu

# Only if time ran out or the job was pre-empted: not when the run is finished or you stopped it.
hvdtrain requeue "$@"

#!/bin/bash
# Molecular dynamics of one large structure, split over all tasks.
# With hvdtrain's environment active:  sbatch md.sbatch MODEL INPUT [OPTION ...]    for LAMMPS
#                                      sbatch md.sbatch script.py [ARGUMENT ...]    for ASE, with distributed=True
# Add your site's --account and --partition. For GPUs, add --gpus-per-node with one for each task.
#SBATCH --job-name=hvdtrain-md
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
set -euo pipefail

launch=(srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
if [[ $1 == *.py ]]; then
    "${launch[@]}" python "$@"
elif [[ -n ${SLURM_MPI_TYPE:-} ]]; then
    # Each task runs an lmp with `pair_style hvdtrain`. Its MPI must understand that type of `srun --mpi=list`.
    "${launch[@]}" hvdtrain lammps "$@"
else
    # Likewise, through the mpirun of LAMMPS's own MPI. The MPICH of hvdtrain's extra needs this way.
    mpirun -np "$SLURM_NTASKS" hvdtrain lammps "$@"
fi

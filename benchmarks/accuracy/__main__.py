"""The test errors of trained models."""

from benchmarks.accuracy import batches, decisions, fine_tuning, materials, molecules, published, states
from benchmarks.harness import run_parts

PARTS = {
    "mlearn": published.mlearn,
    "nbmotaw": published.alloy,
    "aspirin": published.aspirin,
    "beside-mace": published.beside_mace,
    "decisions": decisions.decisions,
    "ridge": decisions.ridge,
    "charges": states.charges,
    "molecule": molecules.defaults,
    "molecule-mace": molecules.mace,
    "batch-epochs": batches.equal_epochs,
    "batch-time": batches.equal_errors,
    "tial": materials.tial,
    "mptrj": materials.mptrj,
    "core": materials.core,
    "forms": materials.forms,
    "fine-tuning": fine_tuning.beside_a_new_model,
    "replay": fine_tuning.replay,
    "selection": molecules.selection,
    "validation": molecules.validation,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)

"""A short text by which ranks can tell whether they have loaded the same model."""

import hashlib
import json
from dataclasses import asdict

import torch

from hvdtrain.models.saving import SavedModel


def fingerprint(model: SavedModel) -> str:
    """A digest of what was loaded. The file itself may have been replaced since, by a run that is still training."""
    digest = hashlib.sha256(json.dumps(asdict(model.recipe), sort_keys=True).encode())
    for name in sorted(model.weights):
        digest.update(name.encode())
        digest.update(model.weights[name].detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]

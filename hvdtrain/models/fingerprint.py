"""A short text by which ranks can tell whether they have loaded the same model."""

import hashlib
import json
from dataclasses import asdict

import torch

from hvdtrain.models.saving import SavedModel


def fingerprint(model: SavedModel) -> str:
    """Return a digest of the recipe and the weights that were loaded.

    The file is not hashed, since a run that is still training may have replaced it by now.
    """
    digest = hashlib.sha256(json.dumps(asdict(model.recipe), sort_keys=True).encode())
    for name in sorted(model.weights):
        digest.update(name.encode())
        values = model.weights[name].detach().cpu().flatten().contiguous()
        digest.update(values.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]

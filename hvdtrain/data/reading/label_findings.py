"""Which findings bear on a frame's labels, and which labels they leave out."""

from dataclasses import replace

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.keys import PREDICTION_MARK, MatchedKeys
from hvdtrain.targets import STRESS, TARGETS

_TARGET_NAMES = tuple(target.name for target in TARGETS)


def about_predictions(keys: MatchedKeys, settings: ReadingConfig) -> list[Finding]:
    """Return the finding for a frame of predictions, where the model's values have the targets' names as keys."""
    predicted = tuple(name for name in _TARGET_NAMES if name in keys.get(name, ()))
    if not predicted:
        return []
    configured_keys = [getattr(settings.keys, name) or "" for name in _TARGET_NAMES]
    if any(key.startswith("label_") for key in configured_keys) and not settings.old_rules:
        text = f"have only a model's prediction for their {' and '.join(predicted)}, so that is left out"
        return [Finding(Kind.UNUSABLE_LABEL, text, predicted)]
    text = (
        f"hold a model's predictions, as their key {PREDICTION_MARK} shows. The labels that it was compared with, "
        "if any, are read with 'data.keys={energy: label_energy, forces: label_forces}', to which "
        "`stress: label_stress` adds their stress"
    )
    return [Finding(Kind.PREDICTED, text, predicted)]


def in_force(findings: list[Finding], keys: MatchedKeys, old_rules: bool) -> list[Finding]:
    """Return those of a frame's findings that bear on it, each once, with the kind that it has in this run."""
    result = []
    for finding in dict.fromkeys(findings):
        if _refuses_only_labels(finding) and _quantities(finding).isdisjoint(keys):
            continue
        if old_rules and finding.kind not in (Kind.NOTE, Kind.UNUSABLE_LABEL):
            text = f"{finding.text}. This run began before that was checked, so it reads them as it did then"
            finding = replace(finding, kind=Kind.NOTE, text=text)
        result.append(finding)
    return result


def quantities_left_out(findings: list[Finding]) -> set[str]:
    """Return the names of the labels that these findings keep from being read."""
    quantities = set()
    for finding in findings:
        if finding.kind in (Kind.UNUSABLE_LABEL, Kind.OTHER_SURFACE):
            quantities |= _quantities(finding)
    return quantities


def _refuses_only_labels(finding: Finding) -> bool:
    if finding.kind is Kind.UNKNOWN_UNIT:
        return bool(finding.labels)
    return finding.kind is Kind.PREDICTED


def _quantities(finding: Finding) -> set[str]:
    """Return the quantities of a file that a finding is about. One about the stress is about the virial too."""
    quantities = set(finding.labels or _TARGET_NAMES)
    if STRESS.name in quantities:
        quantities.add("virial")
    return quantities

"""Where the bundle and the check keep their files. Git ignores all of them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / "gpu-bundle"
MANIFEST = BUNDLE / "manifest.json"
REPORT = ROOT / "gpu-report"
WORK = ROOT / "build" / "gpu-check"
VENV = WORK / "venv"
PYTHON = VENV / "bin" / "python"

"""Trains several configs in one launch: in_turn.py CONFIG..."""

import sys

import hvdtrain

for config in sys.argv[1:]:
    hvdtrain.train(config)

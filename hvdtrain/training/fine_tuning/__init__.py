"""Fine-tuning: starting from a saved model, holding some of its weights, and replaying frames that it knows."""

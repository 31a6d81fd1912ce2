"""Running a saved model."""

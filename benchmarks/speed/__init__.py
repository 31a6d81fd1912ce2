"""How fast one process trains and predicts, by itself and beside other programs."""

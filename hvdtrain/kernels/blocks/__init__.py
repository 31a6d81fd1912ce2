"""The operations that a layer is made of. `base.Block` says what each of them provides."""

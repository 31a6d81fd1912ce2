"""Programs that the tests start as ranks."""

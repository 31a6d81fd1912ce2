"""From users' files to batches of graphs."""

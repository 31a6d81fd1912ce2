"""Reading users' files into frames with labels in eV and Å."""

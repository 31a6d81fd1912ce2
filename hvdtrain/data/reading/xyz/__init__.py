"""Extended XYZ files."""

"""The config's schema, and reading it from YAML."""

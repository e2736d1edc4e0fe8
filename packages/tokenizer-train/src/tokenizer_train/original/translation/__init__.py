"""Reading the original project's YAML files, and translating them into this package's config."""

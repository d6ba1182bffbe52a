"""One package per command: `flags` defines its settings, and `command` its `run` function."""

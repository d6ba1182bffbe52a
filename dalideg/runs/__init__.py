"""Stored formats: settings, run directories and sweeps."""

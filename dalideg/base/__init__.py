"""Utilities for every layer: errors, progress, threads, devices, settings and atomic file writes."""

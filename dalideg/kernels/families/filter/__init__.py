"""Symmetric separable filters."""

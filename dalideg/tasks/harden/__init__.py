"""Hardening: distill a model into an expert for degraded images, behind a router."""

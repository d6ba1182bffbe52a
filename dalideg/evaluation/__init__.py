"""Task-independent evaluation: sweep plans, sample selection, the scoring loop and plots."""

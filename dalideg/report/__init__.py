"""The HTML report, which groups and compares evaluated runs."""

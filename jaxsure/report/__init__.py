"""Presentation of results: a self-contained HTML page, a notebook card, and plots."""

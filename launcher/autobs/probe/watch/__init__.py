"""Watches a rank train: counts its steps, measures its memory, and decides when the trial has seen enough."""

"""Helpers that users call in their own training code."""

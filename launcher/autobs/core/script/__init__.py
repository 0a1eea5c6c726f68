"""What the trials say about a script. Each module answers one question from the same evidence."""

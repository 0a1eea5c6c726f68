"""What one trial shows on its own, read from its recording."""

"""What only the user's source can tell. It raises doubts, and never lets a batch grow."""

"""The script's data: its loaders, their largest samples, and the shapes of batches."""

"""The launcher: from a command line to an exec of torchrun."""

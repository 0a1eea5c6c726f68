"""Runs trials on this node: the launcher's end of the processes in `autobs.probe`."""

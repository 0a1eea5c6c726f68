"""The settings that change only the speed and the memory: activation checkpointing and the loader's workers."""

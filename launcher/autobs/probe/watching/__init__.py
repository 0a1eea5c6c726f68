"""Watches the script's whole numbers, schedulers and gradients, and lets a trial bring forward what they put off."""

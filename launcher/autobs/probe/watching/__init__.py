"""Watches how the script uses its whole numbers, and lets a trial bring forward what they put off."""

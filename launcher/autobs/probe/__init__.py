"""What runs inside a trial: it starts the script, watches it, stops it and reports."""

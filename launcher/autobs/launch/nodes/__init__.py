"""How the launchers of a job's nodes find each other, run trials together, and agree on one plan."""

"""One command that builds, checks and times everything, and writes one report."""

"""Real packages that create their own sessions, each used as its manual says."""

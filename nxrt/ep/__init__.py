"""The execution provider: what ORT talks to, from a session's creation to each variant."""

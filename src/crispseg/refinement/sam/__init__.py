"""SAM as a first stage, for errors that are too large for local evidence. Only its use imports torch."""

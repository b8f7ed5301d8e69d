"""The error rates of the checks that interpret a model's output, and the fit of the letterbox test."""

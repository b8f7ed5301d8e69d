"""Errors, limits and input checks that every layer shares."""

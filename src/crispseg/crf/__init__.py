"""The CRF: its settings, its terms and the one mean-field loop."""

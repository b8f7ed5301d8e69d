"""Scoring instance predictions by mask AP and boundary AP."""

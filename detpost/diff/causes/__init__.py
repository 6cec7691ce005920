"""Naming the bug behind a difference."""

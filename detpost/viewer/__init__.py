"""The viewer: one page for runs, diffs and evaluations."""

"""What hand-written scripts save: rows of a box, a score and a class, in a table, as JSON or as text."""

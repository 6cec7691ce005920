"""Reading and encoding images and videos."""

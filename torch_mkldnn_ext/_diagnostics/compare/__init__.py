"""`compare`: a script run as stock and accelerated."""

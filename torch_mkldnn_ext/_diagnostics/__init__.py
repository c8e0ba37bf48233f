"""`report`, `verify`, `bench`, `compare` and the installation check."""

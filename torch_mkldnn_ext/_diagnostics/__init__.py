"""`report`, `verify`, `bench` and the installation check."""

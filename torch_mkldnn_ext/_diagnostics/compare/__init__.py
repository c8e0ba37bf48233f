"""`compare` and `run --compare`: a script's steps take turns on stock's kernels and on ours."""

"""Records of per-parameter gradient statistics, and reports on them."""

"""Pool stored results, pair methods with baselines, and compare and rank them."""

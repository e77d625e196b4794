"""Whether to trust a merge: the report on its modules, and the committee baselines."""

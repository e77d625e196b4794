"""Starting values, step sizes and weak priors, all sized from the data."""

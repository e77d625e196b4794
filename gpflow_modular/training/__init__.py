"""Training: defaults sized from the data, and the searches for modules, models and meta-GPs."""

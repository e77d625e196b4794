"""`fit_module` and `fit_modules`: from parts of a data set to modules, many at a time."""

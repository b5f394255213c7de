"""Pure functions that train a classifier, with or without universal perturbations."""

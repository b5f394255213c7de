"""Models, threats, transforms and metrics. Everything here is pure: it does no I/O."""

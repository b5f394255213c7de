"""The audit: a fixed protocol of attacks that gives one fooling rate for a model."""

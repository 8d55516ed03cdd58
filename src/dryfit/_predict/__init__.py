"""The one estimator, its lower bounds, and the session that supplies its traces."""

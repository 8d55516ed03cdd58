"""The parts of fit_serving.py."""

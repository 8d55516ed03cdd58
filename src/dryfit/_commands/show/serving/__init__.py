"""Reads what a serving benchmark saved, and sets it beside the prediction."""

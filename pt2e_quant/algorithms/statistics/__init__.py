"""Calibration data, and what recovery methods measure on it."""

"""Holds a `QuantMethod` for each way in which checkpoints store weights, and the calibration of q4."""

"""The scoring loop and the verified fast predictor."""

"""The verifier, and the drafters that run on the device."""

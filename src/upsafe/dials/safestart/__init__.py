"""SafeStart: a calibrated gate engages the safety experts at the start of an answer."""

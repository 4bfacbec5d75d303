"""The YuNet detector. `detector` describes the algorithm."""

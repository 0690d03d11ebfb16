"""The on-device benchmark, and the checks of `doctor`."""

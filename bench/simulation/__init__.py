"""Recorded or made-up replies played against cost curves. No model runs, so everything here is simulated."""

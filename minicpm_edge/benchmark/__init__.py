"""`minicpm-edge bench`: what users measure on their own machine."""

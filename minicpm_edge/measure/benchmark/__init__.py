"""What `minicpm-edge bench` runs and reports."""

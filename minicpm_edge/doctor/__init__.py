"""What `minicpm-edge doctor` checks."""

"""What a caller holds. It checks, hands over and waits."""

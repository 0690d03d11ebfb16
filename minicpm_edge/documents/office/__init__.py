"""What the readers of office formats share: archives, anydoc, and the labels and formats of numbers."""

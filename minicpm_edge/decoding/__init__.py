"""Context, sampling, proposals, the scheduler and the loop: token ids in, token ids out."""

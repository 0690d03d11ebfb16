"""The threads and what runs on them: sessions, the scheduler that admits and batches requests, and caches."""

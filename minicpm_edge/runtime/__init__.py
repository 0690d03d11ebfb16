"""The threads and what lives on them: a session, its generations and their warm contexts."""

"""Text at places on a page, as prose and tables. A PDF does not say which is which."""

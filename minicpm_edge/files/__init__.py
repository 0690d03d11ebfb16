"""Reading the files that people and programs hand us, and writing our own safely."""

"""Where proposals come from: the draft, prompt lookup, and the tokens that a grammar forces."""

"""The changes that can answer a failure. `recovery.ladders` puts them in order for each cause."""

"""The values that the other packages share. Imports nothing of ours."""

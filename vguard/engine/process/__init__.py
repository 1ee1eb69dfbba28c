"""The processes of one start. The keeper imports from here without site-packages, so this file imports nothing."""

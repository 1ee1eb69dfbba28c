"""Whether a serving engine hangs: `judge` decides, from the `signs`, within the `timeouts`."""

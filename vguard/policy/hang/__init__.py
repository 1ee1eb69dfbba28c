"""Whether a serving engine hangs: `judge` decides, from the `signs`, within the `timeouts`.

`decoding` decides it for an engine that still prefills.
"""

"""Events out: console, metrics, systemd, webhook."""

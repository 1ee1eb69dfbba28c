"""The state machine and the judges. Pure: no clock, socket or process."""

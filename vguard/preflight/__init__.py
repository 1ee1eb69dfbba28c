"""Rules that turn a launch and facts about the host into findings. Pure."""

"""What the shield reads in a request and in an answer."""

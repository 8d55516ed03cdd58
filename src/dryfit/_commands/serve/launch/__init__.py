"""What starts a deployment and measures it: command lines, and the folder that --emit writes."""

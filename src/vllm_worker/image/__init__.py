"""What builds the image: the Dockerfile's steps, and the folder that `init` writes."""

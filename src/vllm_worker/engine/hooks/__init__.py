"""What the worker plugs into the extension points that vLLM supports."""

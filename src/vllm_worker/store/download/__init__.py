"""Downloads files from the Hugging Face Hub and from buckets."""

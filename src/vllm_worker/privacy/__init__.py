"""What may be shown to whom. Each rule names what is known to be safe, and withholds the rest."""

"""All that differs between models: finding and loading them, adapters, and chat formats."""

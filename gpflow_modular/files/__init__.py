"""The `.gpm` format: safetensors with a JSON header. No pickle, and no import by name."""

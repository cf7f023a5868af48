"""The per-device program: its instructions, its passes and its verifier."""

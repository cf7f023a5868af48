"""From records in files to examples of tokens and patches."""
